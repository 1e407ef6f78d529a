// Whatever comes from the server is written as text, never as markup. URLs are relative, for mounting.
const STATUSES = ["streaming", "retrying", "pending", "done", "error", "aborted"];
const ROWS = 100;
const WINDOW = 60;

const $ = (id) => document.getElementById(id);
const number = (n) => Math.round(n).toLocaleString("en");
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const streamPath = (id) => `v1/streams/${encodeURIComponent(id)}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function row(name, ...numbers) {
  return element("tr", "", element("td", "", name), ...numbers.map((n) => element("td", "number", n)));
}

function notify(error) {
  $("notice").textContent = error?.message ?? "";
}

let token = sessionStorage.getItem("streamkit-token");

async function call(path, method = "GET") {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { method, headers }).catch(() => {
    throw new Error("The server is out of reach. Trying again…");
  });
  if (response.status === 401) {
    const refused = token;
    askForToken();
    throw new Error(refused ? "The server does not accept that token." : "");
  }
  const body = await response.json().catch(() => null);
  if (!response.ok) throw new Error(body?.error?.message ?? `HTTP ${response.status}`);
  return body;
}

function askForToken() {
  sessionStorage.removeItem("streamkit-token");
  token = null;
  document.querySelector("main").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  sessionStorage.setItem("streamkit-token", token);
  $("login").reset();
  $("login").hidden = true;
  refresh();
};

// Throughput

let earlier = null;
let rates = [];

function drawThroughput(workers) {
  const now = performance.now() / 1000;
  const totals = new Map(workers.map((worker) => [worker.name, worker.output_tokens]));
  if (earlier && now - earlier.at < 0.9) return;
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
    $("rate").textContent = number(smooth.at(-1));
    $("peak").textContent = `peak ${number(peak)}`;
  }
  earlier = { at: now, totals };
}

// Counts, workers and retries

function drawOverview({ counts, workers }) {
  $("counts").replaceChildren(
    ...STATUSES.map((name) => element("div", `card status ${name}`, name, element("b", "", number(counts[name])))),
  );
  $("workers").replaceChildren(
    ...workers.map(({ name, running, concurrency, output_tokens, retries, halted }) =>
      row(
        Object.assign(element("span", halted ? "error" : "", halted ? `Halted: ${halted}` : name), {
          title: halted ? `${name}: ${halted}` : name,
        }),
        concurrency ? `${number(running)} / ${number(concurrency)}` : number(running),
        number(output_tokens),
        number(sum(Object.values(retries))),
      ),
    ),
  );
  const causes = new Map();
  for (const [cause, count] of workers.flatMap((worker) => Object.entries(worker.retries))) {
    causes.set(cause, (causes.get(cause) ?? 0) + count);
  }
  $("retries").replaceChildren(...[...causes].sort((a, b) => b[1] - a[1]).map(([c, n]) => row(c, number(n))));
  $("no-workers").hidden = workers.length > 0;
  $("no-retries").hidden = causes.size > 0;
  drawThroughput(workers);
}

// The list. Rows keep their place, so that a click on Abort never lands on a stream that just moved there.

const rows = new Map();
let watched = null;

function newRow(id) {
  const open = element("button", "link", id);
  open.onclick = () => watch(id).catch(notify);
  const abort = element("button", "abort", "Abort");
  abort.setAttribute("aria-label", `Abort ${id}`);
  abort.onclick = () => call(streamPath(id), "DELETE").then(refresh, notify);
  const made = row(open, "", "", abort);
  made.title = id;
  return made;
}

function drawStreams(streams, total) {
  const listed = new Map(streams.map((stream) => [stream.id, stream]));
  const pointedAt = $("streams").matches(":hover");
  for (const [id, tr] of rows) {
    if (listed.has(id)) continue;
    tr.cells[1].className = "muted";
    tr.cells[1].textContent = "left the list";
    tr.querySelector(".abort").disabled = true;
    if (!pointedAt) rows.delete(id) && tr.remove();
  }
  for (const [id, { status, attempts }] of listed) {
    if (!rows.has(id) && rows.size < ROWS) rows.set(id, $("streams").appendChild(newRow(id)));
    const tr = rows.get(id);
    if (!tr) continue;
    tr.classList.toggle("watched", id === watched);
    tr.cells[1].className = `status ${status}`;
    tr.cells[1].textContent = status;
    tr.cells[2].textContent = attempts;
    Object.assign(tr.querySelector(".abort"), { hidden: STATUSES.indexOf(status) > 2, disabled: false });
  }
  const shown = Math.min(listed.size, ROWS);
  $("shown").textContent = shown ? `${number(shown)} of ${number(Math.max(total, shown))}` : "No such streams.";
}

// One stream's text

let events = null;

function conclude(status, words) {
  $("outcome").className = `status ${status}`;
  $("outcome").textContent = words;
}

const APPLY = {
  text: ({ delta }) => $("text").append(delta),
  reasoning: ({ delta }) => $("reasoning").append(delta),
  "tool-call-ready": ({ id, name, args }) => {
    $("calls").appendChild(element("li", "", `${name}(${JSON.stringify(args)})`)).dataset.id = id;
  },
  rewind: ({ text, reasoning = "", tool_calls = [] }) => {
    $("text").textContent = text;
    $("reasoning").textContent = reasoning;
    for (const item of [...$("calls").children]) if (!tool_calls.includes(item.dataset.id)) item.remove();
  },
  done: () => conclude("done", "done"),
  error: ({ kind, message }) => conclude(kind === "Aborted" ? "aborted" : "error", message),
};

async function watch(id) {
  if (token) await call("v1/session", "POST"); // EventSource cannot send the token, but sends this cookie
  events?.close();
  watched = id;
  for (const [each, tr] of rows) tr.classList.toggle("watched", each === id);
  $("watched").textContent = id;
  $("hint").hidden = true;
  APPLY.rewind({ text: "" });
  const source = (events = new EventSource(`${streamPath(id)}/events`));
  source.onopen = () => conclude("streaming", "live");
  source.onerror = () =>
    source.readyState === source.CLOSED ? conclude("error", "cannot be read") : conclude("retrying", "reconnecting");
  source.onmessage = ({ data }) => {
    const chunk = JSON.parse(data);
    const pane = $("pane");
    const atEnd = pane.scrollTop + pane.clientHeight > pane.scrollHeight - 30;
    APPLY[chunk.type]?.(chunk);
    if (atEnd) pane.scrollTop = pane.scrollHeight;
    if (chunk.type === "done" || chunk.type === "error") source.close();
  };
}

// Polling

async function refresh() {
  const filter = $("filter").value;
  const statuses = filter.split(",");
  try {
    const overview = await call("v1/overview");
    const pages = await Promise.all(statuses.map((each) => call(`v1/streams?status=${each}&limit=${ROWS}`)));
    document.querySelector("main").hidden = false;
    drawOverview(overview);
    const total = sum(statuses.map((each) => overview.counts[each]));
    if (filter === $("filter").value) drawStreams(pages.flatMap((page) => page.streams), total);
    notify(null);
  } catch (error) {
    notify(error);
  }
}

$("filter").onchange = () => {
  rows.clear();
  $("streams").replaceChildren();
  refresh();
};

for (;;) {
  if ($("login").hidden && !document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
