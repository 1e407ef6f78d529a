// Ask for everything once a second, and never let old figures pass for new.

let freshAt = null;

function warn(error) {
  if (!signedIn()) return;
  const cause = error.message.replace("; try again", "");
  write($("notice"), `Not up to date: ${cause}. The page keeps asking.`);
  write($("freshness"), freshAt ? `stale, as of ${clock(freshAt)}` : "no data yet", "status error");
  document.body.classList.add("stale");
  earlier = null;
  reveal();
}

function reveal() {
  document.querySelector("main").hidden = false;
  $("sign-out").hidden = !token;
}

async function refresh() {
  const parts = [get("v1/overview").then(drawOverview), refreshList(), refreshReader()];
  let failed = null; // the first failure says most, since the others only time out
  await Promise.all(parts.map((part) => part.catch((error) => warn((failed ??= error)))));
  if (failed || !signedIn()) return;
  freshAt = new Date();
  write($("notice"), "");
  write($("freshness"), "up to date", "status done");
  document.body.classList.remove("stale");
  reveal();
}

watch();
if (token) reveal();
for (;;) {
  if (signedIn() && !document.hidden) await refresh();
  await pause(1000);
}
