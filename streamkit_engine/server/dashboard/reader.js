// One stream. Its text and calls come as events, and all else from `details`, which is polled.

let watched = null;

function pretty(value = null) {
  const line = JSON.stringify(value);
  return typeof value === "string" ? value : line.length < 70 ? line : JSON.stringify(value, null, 2);
}

const block = (className, text) => Object.assign(element("pre", className, text), { dir: "auto" });

function watch() {
  const id = new URLSearchParams(location.hash.slice(1)).get("stream");
  watched?.leaving.abort();
  watched = id ? { id, leaving: new AbortController(), calls: new Map(), lastEvent: "", polls: 0 } : null;
  $("hint").hidden = Boolean(id);
  $("opened").hidden = !id;
  for (const [each, tr] of rows) tr.classList.toggle("watched", each === id);
  if (!id) return;
  write($("watched"), id);
  for (const name of ["outcome", "explanation", "result", "gist", "asked", "text", "reasoning"]) write($(name), "");
  for (const name of ["retry", "abort", "attempts", "thinking", "request"]) $(name).hidden = true;
  for (const name of ["approvals", "calls"]) Object.assign($(name), { textContent: "", drawn: null });
  $("request").open = $("attempts").open = false;
}

onhashchange = () => {
  watch();
  refreshReader().catch(warn);
};

async function refreshReader() {
  const stream = watched;
  if (!stream) return;
  const turn = ++stream.polls;
  const details = await get(`${streamPath(stream.id)}/details`).catch((error) => {
    if (![400, 403, 404].includes(error.status)) throw error;
    return { unreadable: error.message };
  });
  if (stream !== watched || turn !== stream.polls) return;
  if (details.unreadable) {
    $("retry").hidden = $("abort").hidden = true;
    write($("outcome"), "cannot be read", "status error");
    return write($("explanation"), details.unreadable, "banner error");
  }
  // Events that were cut, or a retry after the end, are taken up again here.
  const key = `${details.status} ${details.attempts}`;
  if (stream.lastEvent === "end" && !stream.reading && key !== stream.endedAs) stream.lastEvent = "";
  stream.endedAs = key;
  if (stream.lastEvent !== "end" && !stream.reading) readEvents(stream);
  drawDetails(stream, details);
  if (!stream.request) {
    stream.request = await get(`${streamPath(stream.id)}/request`);
    if (stream === watched) drawRequest(stream.request);
  }
}

function drawDetails(stream, details) {
  const { status, attempts, history, error, waiting, approvals, finish_reason } = details;
  const [kind, words] = verdict(details);
  write($("outcome"), words, `status ${kind}`);
  const cause = error && [error.kind ?? "ProviderError", error.status && `HTTP ${error.status}`, error.code];
  const explanation = cause
    ? `${cause.filter(Boolean).join(" · ")}: ${error.message}`
    : waiting && !approvals.length
      ? `Waiting: ${waiting}`
      : (SHORTFALLS[finish_reason]?.[1] ?? (status === "pending" ? "Waiting for its turn." : ""));
  write($("explanation"), explanation, `banner ${kind}`);
  $("abort").hidden = FINISHED.includes(status);
  $("retry").hidden = !["error", "aborted"].includes(status);

  $("attempts").hidden = !history.length;
  write($("attempts").firstChild, `${number(attempts)} ${attempts === 1 ? "attempt" : "attempts"}`);
  redraw($("history"), history, drawAttempt);
  if (error && !stream.details?.error) $("request").open = $("attempts").open = true;
  redraw($("approvals"), approvals, (approval) => drawApproval(stream, approval));
  stream.details = details;
  drawCalls(stream);
}

function drawAttempt({ number: value, started, ended, model, endpoint, outcome, message }) {
  const began = new Date(started * 1000);
  const day = began.toDateString() === new Date().toDateString() ? "" : `${began.toLocaleDateString("sv")} `;
  const kind = { done: "done", stopped: "aborted" }[outcome] ?? "error";
  const facts = [day + clock(began), ended && duration(ended - started), model, endpoint].filter(Boolean);
  const cause = message?.startsWith(outcome) ? message : [outcome, message].filter(Boolean).join(": ");
  const item = element("li", "", element("p", "muted", facts.join(" · ")), element("p", kind, cause));
  return Object.assign(item, { value });
}

function drawRequest({ messages = [], params = {}, source }) {
  // A file is named, not shown: the page makes no outside requests.
  const partText = (part) => part?.text ?? `[${part?.type ?? "data"}]`;
  const textOf = (message) => {
    const content = message.content ?? message.parts ?? (message.tool_calls ? "" : message);
    const calls = [message.tool_calls ?? []].flat().map((call) => JSON.stringify(call?.function ?? call));
    return [...(Array.isArray(content) ? content.map(partText) : [pretty(content)]), ...calls].join("\n").trim();
  };
  const lines = messages.map((message) => [message.role ?? message.type, textOf(message)]);
  write($("gist"), (lines.at(-1)?.[1] ?? source ?? "").slice(0, 200));
  if (source) lines.push(["source", source]);
  if (Object.keys(params).length) lines.push(["params", JSON.stringify(params)]);
  $("asked").replaceChildren(...lines.flatMap(([role, text]) => [element("p", "muted", role), block("", text)]));
  $("request").hidden = !lines.length;
}

// Text and tool calls

const APPLY = {
  text: ({ delta }) => $("text").append(delta),
  reasoning: ({ delta }) => $("reasoning").append(delta),
  "tool-call-ready": ({ id, name, args, raw_args }, calls) => calls.set(id, { id, name, args: args ?? raw_args }),
  "tool-progress": ({ id, message = "" }, calls) => Object.assign(calls.get(id) ?? {}, { progress: message }),
  "tool-result": ({ id, result, error }, calls) => Object.assign(calls.get(id) ?? {}, { ended: true, result, error }),
  done: ({ refusal }) => refusal && !$("text").textContent && $("text").append(refusal),
  rewind: ({ text, reasoning = "", tool_calls = [] }, calls) => {
    $("text").textContent = text;
    $("reasoning").textContent = reasoning;
    for (const id of calls.keys()) if (!tool_calls.includes(id)) calls.delete(id);
  },
};

// Not EventSource, which cannot send the token and never comes back after a refusal.
async function readEvents(stream) {
  stream.reading = true;
  try {
    const headers = { "Last-Event-ID": stream.lastEvent };
    const response = await send(`${streamPath(stream.id)}/events`, { headers, signal: stream.leaving.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let piece = await reader.read(); !piece.done && stream === watched; piece = await reader.read()) {
      const events = (rest + piece.value).split("\n\n");
      rest = events.pop();
      applyEvents(stream, events);
    }
  } catch (error) {
    if (!(error instanceof TypeError || error.name === "AbortError" || "status" in error)) throw error;
  } finally {
    stream.reading = false; // the next poll says what is wrong, or reads on
  }
}

function applyEvents(stream, events) {
  const pane = $("pane");
  const follows = pane.scrollTop + pane.clientHeight > pane.scrollHeight - 30;
  for (const [, id, data] of events.map((event) => /^id: (.*)\ndata: (.*)$/s.exec(event)).filter(Boolean)) {
    if (!stream.lastEvent) APPLY.rewind({ text: "" }, stream.calls);
    const chunk = parse(data);
    APPLY[chunk.type]?.(chunk, stream.calls);
    stream.lastEvent = id;
    if (id === "end" || chunk.type === "approval") refreshReader().catch(warn);
  }
  $("thinking").hidden = !$("reasoning").textContent;
  drawCalls(stream);
  if (follows && !FINISHED.includes(stream.details.status)) pane.scrollTop = pane.scrollHeight;
}

function callState({ id, ended, error, progress }, { approvals, denied_calls, status }) {
  if (denied_calls.includes(id)) return ["error", "denied"];
  if (error?.startsWith("Outcome unknown")) return ["retrying", "outcome unknown"];
  if (ended) return error == null ? ["done", "ran"] : ["error", "failed"];
  if (approvals.some(({ call }) => call?.id === id)) return ["approval", NAMES.approval];
  if (progress === undefined) return ["pending", "not run"];
  return FINISHED.includes(status) ? ["retrying", "outcome unknown"] : ["streaming", progress || "running"];
}

function drawCalls({ calls, details }) {
  const shown = [...calls.values()].map((call) => [call, ...callState(call, details)]);
  redraw($("calls"), shown, ([{ name, args, ended, result, error }, kind, words]) => {
    const call = element("code", "", `${name}(${JSON.stringify(args)})`);
    const head = element("p", "", call, element("span", `status ${kind}`, words));
    return element("li", "", head, ...(ended ? [block("muted", error ?? pretty(result))] : []));
  });
}

// Actions. Each is sent once, and the page says what came of it.

async function act(stream, [doing, done], path, options) {
  // The operator may have moved on to another stream by the time that it fails.
  const say = (words, kind) => {
    if (stream === watched) write($("result"), words, kind);
    else if (kind === "error") alert(`${stream.id}: ${words}`);
  };
  say(`${doing}…`, "muted");
  try {
    const response = await send(streamPath(stream.id) + path, options);
    const { aborted, retried } = response.status === 204 ? {} : await response.json();
    if (aborted === false) throw failure("it had already ended");
    if (retried === false) throw failure("it is running again already, or is done");
    say(`${done[0].toUpperCase()}${done.slice(1)}.`, "done");
  } catch (error) {
    const words = `Not ${done}: ${error.status === 401 ? "sign in, and then try again" : error.message}.`;
    say(words, "error");
    if (error.status === 401) write($("refusal"), words);
  }
  if (signedIn()) refresh();
}

function drawApproval(stream, { id, title, call }) {
  const reason = Object.assign(element("input", ""), { placeholder: "Reason to deny (optional)" });
  reason.ariaLabel = reason.placeholder;
  const button = (label, className, words, approved) => {
    const body = () => JSON.stringify({ approved, reason: (!approved && reason.value.trim()) || null });
    const onclick = ({ detail: clicks }) => {
      // The second half of a double click could land on the next call, which nobody has read.
      if (clicks < 2) act(stream, words, `/approvals/${encodeURIComponent(id)}`, { method: "POST", body: body() });
    };
    return Object.assign(element("button", className, label), { onclick });
  };
  const deny = button("Deny", "deny", ["Denying", "denied"], false);
  const approve = button("Approve", "approve primary", ["Approving", "approved"], true);
  return element(
    "div",
    "banner approval",
    element("b", "", call ? `Run ${call.name}?` : title || "Approve?"),
    ...(call ? [block("", pretty(call.args))] : []),
    element("footer", "", reason, deny, approve),
  );
}

$("retry").onclick = () => act(watched, ["Retrying", "retried"], "/retry", { method: "POST" });
$("abort").onclick = () => {
  const stream = watched;
  write($("doomed"), stream.id);
  $("confirm").returnValue = "";
  $("confirm").onclose = () => {
    if ($("confirm").returnValue) act(stream, ["Aborting", "aborted"], "", { method: "DELETE" });
  };
  $("confirm").showModal();
};
