// Counts, troubles, throughput, workers and retries.

const TILES = ["streaming", "approval", "retrying", "pending", "done", "error", "aborted"];
const NAMES = { approval: "needs approval" };
const WINDOW = 60;

const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));

for (const name of TILES) {
  const label = element("span", `status ${name}`, NAMES[name] ?? name);
  const tile = Object.assign(element("button", "card", label, element("b", "", "–")), { id: `count-${name}` });
  tile.onclick = () => choose($("filter").value === name ? "live" : name);
  $("counts").append(tile);
}

function drawOverview({ counts, workers, trouble }) {
  const approval = Math.min(sum(workers.map((worker) => worker.awaiting_approval)), counts.streaming);
  const shown = { ...counts, approval, streaming: counts.streaming - approval };
  for (const name of TILES) write($(`count-${name}`).lastChild, number(shown[name]));
  drawTroubles(workers, trouble);
  drawWorkers(workers);
  drawThroughput(workers);
}

function drawTroubles(workers, trouble) {
  const byCause = new Map();
  for (const { name, model, halted, trouble } of workers.filter((each) => each.halted ?? each.trouble)) {
    const cause = `${model} ${halted ? "is halted" : "keeps streams waiting"}: ${halted ?? trouble}`;
    byCause.set(cause, { halted, names: [...(byCause.get(cause)?.names ?? []), name] });
  }
  const lines = [...byCause].map(([cause, { halted, names }]) => [
    halted ? "error" : "retrying",
    `On ${names.length > 1 ? "workers" : "worker"} ${names.join(", ")}, ${cause}`,
  ]);
  if (trouble && !lines.length) lines.push(["error", `Streams will wait: ${trouble}.`]);
  redraw($("troubles"), lines, ([kind, words]) => element("p", `banner ${kind}`, words));
}

function drawWorkers(workers) {
  $("workers").replaceChildren(
    ...workers.map(({ name, running, concurrency, retries, halted, stopping, uptime }) =>
      row(
        element("span", halted ? "error" : "", name, halted ? " (halted)" : stopping ? " (stopping)" : ""),
        concurrency ? `${number(running)} / ${number(concurrency)}` : number(running),
        number(sum(Object.values(retries))),
        duration(uptime),
      ),
    ),
  );
  const causes = new Map();
  for (const [cause, count] of workers.flatMap((worker) => Object.entries(worker.retries))) {
    causes.set(cause, (causes.get(cause) ?? 0) + count);
  }
  $("retries").replaceChildren(...[...causes].sort((a, b) => b[1] - a[1]).map(([c, n]) => row(c, number(n))));
  $("no-retries").hidden = causes.size > 0;
  const longest = duration(Math.max(0, ...workers.map((worker) => worker.uptime)));
  const period = workers.length > 1 ? "since each worker started" : `since the start, ${longest} ago`;
  write($("period"), workers.length ? period : "");
}

let earlier = null;
let rates = [];

function drawThroughput(workers) {
  const now = performance.now() / 1000;
  if (earlier && now - earlier.at < 0.9) return;
  const totals = new Map(workers.map((worker) => [worker.name, worker.output_tokens]));
  if (earlier) {
    const gained = sum([...totals].map(([name, n]) => Math.max(n - (earlier.totals.get(name) ?? n), 0)));
    rates = [...rates.filter(({ at }) => at > now - WINDOW), { at: now, gained, took: now - earlier.at }];
    // Workers report about once a second, so single samples would jump.
    const smooth = rates.map((_, i) => {
      const last = rates.slice(Math.max(i - 2, 0), i + 1);
      return sum(last.map((each) => each.gained)) / sum(last.map((each) => each.took));
    });
    const peak = Math.max(...smooth);
    const xs = rates.map(({ at }) => WINDOW - 1 - (now - at));
    const points = smooth.map((rate, i) => `${xs[i]},${99 - (90 * rate) / (peak || 1)}`).join(" ");
    $("line").setAttribute("points", points);
    $("area").setAttribute("points", `${xs[0]},100 ${points} ${WINDOW - 1},100`);
    write($("rate"), number(smooth.at(-1)));
    write($("peak"), `peak ${number(peak)}`);
  }
  earlier = { at: now, totals };
}
