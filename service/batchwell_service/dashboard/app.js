// The page: it asks for the service's status once a second, and draws the view that the address names.

import { getJson, hasToken, setToken } from "./api.js";
import { batches } from "./batches.js";
import { empty, h, patch } from "./dom.js";
import { capitalized, duration } from "./format.js";
import { graphs } from "./graphs.js";
import { progressCard } from "./progress.js";
import { runs, updateRuns } from "./runs.js";
import { overview } from "./streams.js";

const VIEWS = new Map(Object.entries({ overview, batches, runs, graphs }));
const INTERVAL = 1000;
const HISTORY = 300;

let status = null;
let heard = 0;
let trouble = null;
let wake = () => {};

function route() {
  const [name, ...query] = location.hash.slice(1).split("?");
  return [VIEWS.has(name) ? name : "overview", new URLSearchParams(query.join("?"))];
}

async function update() {
  const [view, query] = route();
  const missed = Math.min(HISTORY, Math.ceil((Date.now() - heard) / INTERVAL) + 3);
  const fresh = await getJson(`v1/status?history=${missed}`);
  const known = new Map(status?.started === fresh.started ? status.streams.map((stream) => [stream.name, stream.history]) : []);
  for (const stream of fresh.streams) {
    const earlier = (known.get(stream.name) ?? []).filter(([time]) => time < (stream.history[0]?.[0] ?? Infinity));
    stream.history = [...earlier, ...stream.history].slice(-HISTORY);
  }
  [status, heard] = [fresh, Date.now()];
  if (view === "runs") await updateRuns(query);
}

function tokenForm() {
  const enter = (event) => {
    event.preventDefault();
    setToken(new FormData(event.currentTarget).get("token"));
    wake();
  };
  return h(
    "form.card.token",
    { onsubmit: enter },
    h("h2", "This service needs its token"),
    h("p.note", "It is the value of BATCHWELL_TOKEN, and is kept until this tab closes."),
    h("input", { name: "token", type: "password", "aria-label": "Token", autofocus: true, autocomplete: "off" }),
    h("button", "Open"),
    hasToken() && h("p.error", { role: "alert" }, "That token is wrong."),
  );
}

function banner() {
  const since = status ? ` These figures are ${duration(Math.max(1, (Date.now() - heard) / 1000))} old.` : "";
  const reason = trouble.status ? ` ${capitalized(trouble.message)}` : "";
  return h("p.banner", { role: "alert" }, h("b", "The service is away."), reason, since, " This page keeps trying.");
}

function starting({ body, message }) {
  const note = body.progress ? "Trainers can get batches once the streams are open." : capitalized(message);
  return progressCard("Starting", note, body.progress);
}

function draw() {
  const [view, query] = route();
  const isLocked = trouble?.status === 401;
  const isStarting = trouble?.body?.error?.code === "starting";
  const isAway = trouble && !isLocked && !isStarting;
  const tab = (name) => h("a", { href: `#${name}`, "aria-current": name === view }, capitalized(name));
  const state = isLocked ? "Locked" : isStarting ? "Starting" : trouble ? "Away" : status ? `Up ${duration(Math.max(1, status.time - status.started))}` : "…";
  const body = isLocked ? tokenForm() : isStarting ? starting(trouble) : status ? VIEWS.get(view)(status, query) : !trouble && empty("Connecting…");
  document.title = isAway ? "batchwell (away)" : "batchwell";
  patch(
    document.getElementById("page"),
    h(
      "div",
      { id: "page" },
      h("header.top", h("div", h("span.brand", h("img", { src: "static/icon.svg", alt: "" }), "batchwell"), h("nav", [...VIEWS.keys()].map(tab)), h(`span.state.${isStarting ? "warn" : trouble ? "down" : "up"}`, state))),
      h("div", isAway && banner()),
      h(`main.view.${isAway ? "stale" : ""}`, { "data-key": view }, body),
    ),
  );
}

let isDue = false;
addEventListener("redraw", () => {
  if (!isDue) requestAnimationFrame(() => ((isDue = false), draw()));
  isDue = true;
});
addEventListener("hashchange", () => (draw(), wake()));
document.addEventListener("visibilitychange", () => wake());

draw();
for (;;) {
  const woken = new Promise((resolve) => (wake = resolve));
  if (!document.hidden) {
    trouble = await update().then(() => null, (error) => error);
    draw();
  }
  await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, INTERVAL))]);
}
