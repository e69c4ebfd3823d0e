// A click on a run's point opens its batch. If it has several, or none, a panel below the chart says so.

import { getJson, reasonOf, SLOW } from "./api.js";
import { h, link, redraw } from "./dom.js";
import { count } from "./format.js";

let opened = null; // the chosen point, with the service's `answer` or an `error`

/** Asks for the batches before those that the panel has. */
async function ask(asked) {
  const known = asked.answer?.batches ?? [];
  const query = new URLSearchParams({ metric: asked.line.metric, point: asked.point.id, before: known.length });
  try {
    const answer = await getJson(`${asked.path}/batches?${query}`, SLOW);
    Object.assign(asked, { error: null, answer: { ...answer, batches: [...answer.batches, ...known] } });
  } catch (error) {
    asked.error = reasonOf(error);
  }
  redraw();
}

export async function openPoint(chosen) {
  const [asked, hash] = [(opened = chosen), location.hash];
  await ask(asked);
  const last = asked.answer?.batches.at(-1);
  // A value at the loader's own step is that step's, even if not every step was reported.
  if (opened === asked && location.hash === hash && last && (asked.answer.count === 1 || asked.line.has_loader_steps)) {
    opened = null;
    location.hash = link("batches", last);
  }
}

function batchList({ count: all, recorded, batches }) {
  const text = `It may cover ${count(all)} batches: those that stream ${batches[0].stream} gave since the value before it.`;
  return [
    h("p.wrap", text, recorded < all && ` Only the last ${count(recorded)} were recorded.`),
    h(
      "div.steps",
      batches.length < recorded && h("button.plain", { onclick: () => ask(opened) }, `${count(recorded - batches.length)} earlier`),
      batches.map((batch) => h("a", { href: link("batches", batch) }, `step ${count(batch.step)}`)),
    ),
  ];
}

export function originPanel(path, key) {
  if (opened?.path !== path || opened.key !== key || !(opened.answer || opened.error)) return null;
  const { title, answer, error } = opened;
  const close = () => ((opened = null), redraw());
  return h(
    "div.origin",
    { role: "status" },
    h("div.split", h("b.clip.wrap", title), h("button.plain", { onclick: close }, "Close")),
    answer && (answer.reason ? h("p.wrap", answer.reason) : batchList(answer)),
    error && h("p.error.wrap", error),
  );
}
