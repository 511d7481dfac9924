// What a page says while it loads and when a file fails, and the loading of its viewer.
const byId = (id) => document.getElementById(id);
const element = (tag, values) => Object.assign(document.createElement(tag), values);
const textOf = (problem) => String(problem?.message ?? problem).split("\n")[0].slice(0, 200);
const PATIENCE_SECONDS = 10;

let hasFailed = false;
const progress = (text, share) => {
  const [bar, words] = byId("status").children;
  if (share > 0) bar.value = share; else bar.removeAttribute("value");
  words.textContent = text;
};
const shown = () => {
  document.body.dataset.shown = "";
  byId("status").hidden = true;
};

// Each cause is listed once, and what to do stands under them.
const problems = new Map();
const complain = (cause, advice) => {
  if (problems.has(cause)) return;
  problems.set(cause, advice);
  if (served) fetch("/problem", { method: "POST", body: `${cause} ${advice}` }).catch(() => {});
  listProblems();
};
const listProblems = () => {
  const note = byId("problem");
  note.replaceChildren(
    element("button", { textContent: "Close", onclick: () => { note.hidden = true; } }),
    element("b", { textContent: `${hasFailed ? "The scene" : "Part of the scene"} cannot be shown.` }),
    ...[...problems.keys(), ...new Set(problems.values())].map((textContent) => element("div", { textContent })));
  note.hidden = false;
  byId("status").hidden = true;
};
// An error with `advice` names its file. With none, it has been told already or is the viewer's own.
const explained = (message, advice) => Object.assign(new Error(message), { advice });
const fail = (problem) => {
  hasFailed = true;
  if (problem?.advice || !problems.size) {
    complain(textOf(problem), problem?.advice ?? "Reload the page, in a browser that has WebGL 2.");
  }
  listProblems();
};
addEventListener("unhandledrejection", ({ reason }) => "shown" in document.body.dataset || problems.size || fail(reason));

// Viewers word a missing file and a damaged one alike, so the server is asked which it is.
const blamed = new Map();
const blame = (address, detail = "") => {
  const url = new URL(address, location.href);
  const name = unescaped(url.origin === location.origin ? url.pathname.replace("/scene/", "") : url.origin + url.pathname);
  const why = /^(undefined|\[object.*|)$/.test(detail) ? "" : ` (${textOf(detail).replace(/\.$/, "")})`;
  const again = "Export or copy the scene again, with all of its files.";
  const asking = () => fetch(url, { headers: { Range: "bytes=0-0" } }).then(
    ({ status }) => complain(`${name} ${status === 404 ? "is missing" : `is cut short or damaged${why}`}.`, again),
    () => complain(`${name} cannot be fetched.`, "Check that its server is still running, and reload."));
  if (!blamed.has(name)) blamed.set(name, asking());
  return blamed.get(name);
};
const unescaped = (text) => { try { return decodeURIComponent(text); } catch { return text; } };

const badViewer = ({ url, integrity }, cause = integrity ? "did not load, or is not as it was published" : "is missing, cut short or damaged") =>
  explained(`The viewer's file ${url} ${cause}.`, url.includes("://")
    ? "Check the network and reload, or give splatflow a local copy by --viewer."
    : "Run `npm install` for the viewer again, and then splatflow.");

// Gives, for each file's name, the `url` of a checked copy and the error to throw if it does not run.
const loadViewer = async (links) => {
  const waiting = new Set(Object.values(links)), count = waiting.size, files = {};
  let seconds = 0;
  const tell = () => {
    const [slow] = seconds < PATIENCE_SECONDS ? [] : waiting;
    const { message, advice } = slow ? badViewer(slow, `has not arrived after ${seconds} seconds`) : {};
    const done = count - waiting.size;
    progress(slow ? `${message} ${advice}` : `Loading the viewer: ${done} of ${count} files`, done / count);
  };
  const timer = setInterval(() => { seconds++; tell(); }, 1000);
  tell();
  await Promise.all(Object.entries(links).map(async ([name, link]) => {
    const error = badViewer(link);
    const answer = await fetch(link.url, { integrity: link.integrity }).catch((problem) => { throw problem.advice ? problem : error; });
    const blob = answer.ok && await answer.blob().catch(() => {});
    if (!blob) throw error;
    const type = { js: "text/javascript", css: "text/css" }[name.split(".").pop()];
    files[name] = { blob, url: URL.createObjectURL(new Blob([blob], { type })), error };
    waiting.delete(link);
    tell();
    if (type === "text/css") await added("link", { rel: "stylesheet", href: files[name].url });
  })).finally(() => clearInterval(timer));
  progress("Loading the scene");
  return files;
};
const added = (tag, values) => new Promise((onload) => document.head.prepend(element(tag, { ...values, onload, onerror: onload })));
const imported = ({ url, error }) => import(url).catch(() => { throw error; });
