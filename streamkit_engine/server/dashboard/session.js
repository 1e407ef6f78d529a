// The scripts are joined into one module, in the order that __init__.py lists them.
// Whatever comes from the server is written as text, never as markup. URLs are relative, for mounting.

const $ = (id) => document.getElementById(id);
const number = (n) => Math.round(n).toLocaleString("en");
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const clock = (date) => date.toLocaleTimeString("en-GB");
const streamPath = (id) => `v1/streams/${encodeURIComponent(id)}`;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Only if it has changed, so that a selection survives and a screen reader does not repeat itself.
function write(node, text, className = node.className) {
  if (node.textContent !== text) node.textContent = text;
  node.className = className;
}

function redraw(node, data, draw) {
  const key = JSON.stringify(data);
  if (node.drawn !== key) node.replaceChildren(...data.map(draw));
  node.drawn = key;
}

function duration(seconds) {
  if (seconds < 120) return `${seconds < 10 ? seconds.toFixed(1) : Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

// The token stays in this tab. A mounted app has none, and knows the operator by its own cookie.

const KEY = "streamkit-token";
const TOKEN = /^[!-~]+$/;
const PATIENCE = 4000; // a little longer than the server waits for its store
let token = TOKEN.exec(sessionStorage.getItem(KEY) ?? "")?.[0];

const failure = (message, status) => Object.assign(new Error(message), { status });

async function send(path, { headers, ...options } = {}) {
  const sent = token;
  const all = { "Content-Type": "application/json", ...(sent && { Authorization: `Bearer ${sent}` }), ...headers };
  const response = await fetch(path, { headers: all, ...options }).catch((error) => {
    throw failure(error.name === "TimeoutError" ? "the server does not answer" : "the server is out of reach");
  });
  if (response.status === 401 && sent === token) askForToken(sent ? "The server does not accept that token." : "");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw failure(body?.error?.message ?? `the server answered HTTP ${response.status}`, response.status);
}

// A long account number in a call's arguments must not be rounded on its way to whoever approves it.
const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
const parse = (text) => JSON.parse(text, (_, value, read) => (read && isRounded(value) ? JSON.rawJSON(read.source) : value));
const get = async (path) => parse(await (await send(path, { signal: AbortSignal.timeout(PATIENCE) })).text());
const signedIn = () => $("login").hidden;

function askForToken(why) {
  if (why || signedIn()) write($("refusal"), why);
  sessionStorage.removeItem(KEY);
  token = undefined;
  write($("notice"), "");
  write($("freshness"), "");
  $("confirm").close();
  document.querySelector("main").hidden = $("sign-out").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("token").value.trim();
  $("login").reset();
  if (!TOKEN.test(typed)) {
    return askForToken("A token has only ASCII characters, and no spaces. Were quotes pasted with it?");
  }
  sessionStorage.setItem(KEY, (token = typed));
  $("login").hidden = true;
  refresh();
};

$("sign-out").onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload(); // which also forgets all that was shown
};
