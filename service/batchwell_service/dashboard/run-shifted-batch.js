// After a resume with another batch size or world size, a batch may lie across two usual steps until the epoch ends.
// The Batches tab goes by steps, so such a batch's rows are listed here, with links to the steps that hold them.

import { getJson } from "./api.js";
import { h, link, redraw } from "./dom.js";
import { showPictures } from "./enlarge.js";
import { count } from "./format.js";

const BUILD_TIME = 300000;

let shown = { batch: null };

function load(batch, rank) {
  const { stream, step, across, ...address } = batch;
  const asked = (shown = { batch, rank });
  getJson(`v1/streams/${encodeURIComponent(stream)}/batch?${new URLSearchParams({ ...address, rank, format: "json" })}`, BUILD_TIME)
    .then((built) => (asked.built = built), (error) => (asked.error = error.status ? error.message : "The service did not answer."))
    .then(redraw);
}

function row({ id, file, picture, fields, class: name }) {
  const title = `#${id} ${file ?? ""}`;
  const text = picture ? name : Object.entries(fields).map((field) => field.join(": ")).join(", ");
  const image = picture && h("img", { src: picture, alt: title });
  return h(
    "li",
    image && h("button.picture", { onclick: () => showPictures([{ title, url: picture }]) }, image),
    h("span", h("code.wrap", title), h("span.note.wrap", text)),
  );
}

export function shiftedBatch(batch) {
  if (shown.batch !== batch) load(batch, 0);
  const { built, error, rank } = shown;
  const onchange = ({ target }) => target.reportValidity() && (load(batch, +target.value), redraw());
  const ranks = { type: "number", min: 0, max: batch.world_size - 1, value: 0, required: true, "data-key": batch.step, onchange };
  return h(
    "div.shifted",
    h("b.wrap", `${batch.stream}, step ${count(batch.step)}: epoch ${count(batch.epoch)}, offset ${count(batch.offset)}`),
    h(
      "p",
      "A resume has shifted this batch off the usual steps, so the Batches tab cannot open it. Its rows are below, and also in ",
      batch.across.map((usual, at) => [at ? " and " : "", h("a", { href: link("batches", usual) }, `usual step ${count(usual.step)}`)]),
      ".",
    ),
    batch.world_size > 1 && h("label", "Rank ", h("input", ranks), ` of ${count(batch.world_size)}`),
    error ? h("p.error.wrap", error) : built ? h("ul", { "data-key": rank }, built.rows.map(row)) : h("p.note", "Building it…"),
    built?.rows.length < built?.size && h("p.note", `These are the first ${count(built.rows.length)} of ${count(built.size)} rows.`),
  );
}
