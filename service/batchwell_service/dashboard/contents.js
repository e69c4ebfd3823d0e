// What a stream's batches consist of: the children of a mix, the padding, and what measuring has found.

import { bar, h } from "./dom.js";
import { count, number, plural, sum } from "./format.js";

const CHILDREN_SHOWN = 100;
const MANY_REPEATS = 4;

const fine = (share) => `${+(share * 100).toFixed(share < 0.01 ? 2 : 1)}%`;

export function contents(stream) {
  const parts = [stream.mix && mix(stream), stream.padding.length > 0 && padding(stream), stream.summary.length > 0 && !stream.mix && summary(stream)];
  return parts.some(Boolean) && h("div.contents", parts);
}

function mix({ mix: { children, phase, phases }, batch_size: batchSize }) {
  const rows = sum(children, (child) => child.rows);
  const shown = [...children].sort((a, b) => b.weight - a.weight).slice(0, CHILDREN_SHOWN);
  const row = (child) =>
    h(
      "li.child",
      { "data-key": child.name },
      h("b.clip", { title: child.name }, child.name),
      h("div.share-bar", bar(rows ? child.rows / rows : 0), h("div.weight-tick", { style: { left: `${child.weight * 100}%` } })),
      h("span.share", h("b", rows ? fine(child.rows / rows) : "–"), h("span.note", ` weight ${fine(child.weight)}`)),
      h(
        "span.repeats",
        { title: `One pass over it has ${count(child.size)} positions` },
        h(child.repeats > MANY_REPEATS ? "b.often" : "b", `${number(child.repeats)}×`),
        h("span.note", ` so far, ${number(child.repeats_per_epoch)}× an epoch`),
      ),
    );
  const notes = [
    `Bars are shares of the ${plural(rows, "row")} sent${phases > 1 ? " in this phase" : ""}, and ticks are the weights.`,
    !batchSize && "The weights count batches, whose rows differ in number.",
    "× is how often the run has gone through a child.",
    children.length > shown.length && `${count(children.length - shown.length)} lighter children are not shown.`,
  ];
  return h(
    "div.panel.mix",
    h("h3", "Mix", phases > 1 && h("b", `phase ${phase + 1} of ${phases}`)),
    h("ol.children", shown.map(row)),
    h("p.note", notes.filter(Boolean).join(" ")),
  );
}

function padding(stream) {
  const row = ({ field, padding, items }) => [
    h("span.clip", { title: field }, field),
    bar(padding / (items || 1), "warn"),
    h("span.amount", { title: `${count(padding)} of ${count(items)}` }, fine(padding / (items || 1))),
  ];
  return h("div.panel.padding", h("h3", "Padding in the batches sent"), h("div.shares", stream.padding.map(row)));
}

const summary = (stream) => h("div.panel.summary", h("h3", "Found at the start"), h("ul", stream.summary.map((line) => h("li.wrap", line))));
