// The list. It holds only links, so a click on a row that has just moved does no harm.

const ROWS = 25;
const JUST_ENDED = 5;
const FINISHED = ["done", "error", "aborted"];
// Each view is one or more listings, shown one after the other.
const APPROVAL = "awaiting_approval=true";
const VIEWS = {
  live: [APPROVAL, "status=retrying", "status=streaming", "status=pending"],
  all: [""],
  ...Object.fromEntries(TILES.map((name) => [name, [name === "approval" ? APPROVAL : `status=${name}`]])),
};
// A stream can be done without a whole answer. For each way: what to call it, and what it means.
const SHORTFALLS = {
  length: ["cut off", "The answer reached its token limit (finish reason: length)."],
  content_filter: ["filtered", "The provider's content filter stopped the answer (finish reason: content_filter)."],
  refusal: ["refused", "The model declined to answer (finish reason: refusal)."],
  max_steps: ["out of steps", "The agent used up its steps before it answered (finish reason: max_steps)."],
  pause: ["paused", "The provider paused the turn (finish reason: pause)."],
};

// A stream's colour, and its status in a word or two.
function verdict({ status, awaiting_approval, approvals, finish_reason, error, waiting }) {
  if (awaiting_approval || approvals?.length) return ["approval", NAMES.approval];
  if (waiting) return ["retrying", "waiting"];
  if (status === "error") return [status, error?.kind ?? status];
  if (status === "done" && finish_reason && !["stop", "tool_calls"].includes(finish_reason)) {
    return ["retrying", SHORTFALLS[finish_reason]?.[0] ?? `ended: ${finish_reason}`];
  }
  return [status, status];
}

let starts = [{ part: 0 }]; // where each page up to this one begins
let following = null;
let listed = [];
let justEnded = [];
let pointedAt = null;
let listings = 0;
const rows = new Map();

function turnTo(pages) {
  starts = pages;
  listed = justEnded = [];
  following = pointedAt = null;
  $("rows").scrollTop = 0;
  for (const name of TILES) $(`count-${name}`).ariaPressed = name === $("filter").value;
  refreshList().catch(warn);
}

function choose(view) {
  $("filter").value = view;
  turnTo([{ part: 0 }]);
}

$("filter").append(...Object.keys(VIEWS).map((name) => new Option(NAMES[name] ?? name, name)));
$("filter").onchange = () => choose($("filter").value);
$("search").oninput = () => choose($("filter").value === "live" ? "all" : $("filter").value);
$("next").onclick = () => following && turnTo([...starts, following]);
$("previous").onclick = () => starts.length > 1 && turnTo(starts.slice(0, -1));
$("streams").onpointermove = (event) => {
  pointedAt = event.pointerType === "mouse" ? event.target.closest("tr")?.dataset.id : null;
};
$("streams").onpointerleave = () => (pointedAt = null);

async function fetchPage(parts, { part, after }, search) {
  const streams = new Map();
  while (part < parts.length && streams.size < ROWS) {
    const query = new URLSearchParams({ order: "newest", limit: ROWS - streams.size, search, after: after ?? "" });
    const page = await get(`v1/streams?${query}&${parts[part]}`);
    const wanted = page.streams.filter((each) => !(each.awaiting_approval && parts[part] === "status=streaming"));
    for (const stream of wanted) streams.set(stream.id, stream);
    after = page.next;
    if (!after) part += 1;
  }
  return [[...streams.values()], part < parts.length ? { part, after } : null];
}

// A listing does not say how a stream ended, so that is asked for, once.
async function withEnding(stream) {
  if (!FINISHED.includes(stream.status)) return stream;
  const known = listed.find((each) => each.id === stream.id && each.history);
  const same = known?.status === stream.status && known.attempts === stream.attempts;
  return same ? known : ((await detailsOf(stream.id)) ?? stream);
}

const detailsOf = (id) => get(`${streamPath(id)}/details`).catch(() => null);

async function refreshList() {
  const turn = ++listings;
  const view = $("filter").value;
  const found = await fetchPage(VIEWS[view], starts.at(-1), $("search").value.trim()).catch((error) => {
    if (error.status !== 404 || starts.length === 1) throw error;
    choose(view); // the stream that this page began after has expired
  });
  if (!found) return;
  const streams = await Promise.all(found[0].map(withEnding));
  const present = new Set(streams.map((stream) => stream.id));
  const gone = listed.filter(({ id }) => !present.has(id) && (view === "live" || id === pointedAt));
  const asked = [...gone.filter(({ id }) => id === pointedAt), ...gone.slice(-JUST_ENDED)];
  const left = (await Promise.all(asked.map(({ id }) => detailsOf(id)))).filter(Boolean);
  if (turn !== listings) return;

  // The row under the mouse keeps its place, even if its stream has ended. All others move on.
  const place = listed.findIndex(({ id }) => id === pointedAt);
  const pinned = place >= 0 && [...streams, ...left].find(({ id }) => id === pointedAt);
  listed = streams.filter((stream) => stream !== pinned);
  if (pinned) listed.splice(place, 0, pinned);
  const ended = view === "live" ? left.filter(({ status }) => FINISHED.includes(status)) : [];
  const once = new Map([...ended, ...justEnded].map((stream) => [stream.id, stream]));
  for (const { id } of listed) once.delete(id);
  justEnded = [...once.values()].slice(0, JUST_ENDED);
  following = found[1];
  drawList(streams.length);
}

function drawList(count) {
  const kept = new Set([...listed, ...justEnded].map((stream) => stream.id));
  for (const [id, tr] of rows) if (!kept.has(id) && rows.delete(id)) tr.remove();
  for (const [body, streams] of [[$("streams"), listed], [$("ended"), justEnded]]) {
    // Rows are kept and moved, since a new one would lose a click that is half made, and the focus.
    streams.map(drawRow).forEach((tr, at) => body.rows[at] === tr || body.insertBefore(tr, body.rows[at] ?? null));
  }
  const before = (starts.length - 1) * ROWS;
  write($("shown"), count ? `${number(before + 1)}–${number(before + count)}, newest first` : "No such streams.");
  $("previous").disabled = starts.length === 1;
  $("next").disabled = !following;
}

function drawRow(stream) {
  const { id, attempts } = stream;
  if (!rows.has(id)) {
    const link = Object.assign(element("a", "", id), { href: `#${new URLSearchParams({ stream: id })}` });
    rows.set(id, row(link, "", ""));
  }
  const tr = rows.get(id);
  const [kind, words] = verdict(stream);
  tr.dataset.id = id;
  tr.classList.toggle("watched", id === watched?.id);
  write(tr.cells[1], `${attempts}`);
  write(tr.cells[2], words, `left status ${kind}`);
  return tr;
}
