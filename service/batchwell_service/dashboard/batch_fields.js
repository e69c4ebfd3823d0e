// One field of one row, drawn as what it is. `row` has `pathOf(what)` and `linkTo(what)`, as `rowOf` makes them.

import { getJson, SLOW } from "./api.js";
import { viewPath } from "./batch_requests.js";
import { signal } from "./batch_signals.js";
import { h, link } from "./dom.js";
import { showPictures } from "./enlarge.js";
import { count, plural } from "./format.js";
import { isShortened } from "./pager.js";

const MOST_STEPPED = 100000; // frames that the dialog steps through

/** Add to a row of an answer the ways to ask for more of it, and to link to it. */
export function rowOf(row, { given, address }, rank) {
  const pathOf = (what) => viewPath({ ...address, rank }, { row: row.row, ...what });
  const linkTo = (what) => link("batches", { ...given, row: row.row, ...(address.world_size !== "1" && { of_rank: rank }), ...what });
  return { ...row, rank, pathOf, linkTo };
}

export const formOf = ({ dtype, shape }) => (dtype ? `${dtype}${shape.length ? ` [${shape.join(", ")}]` : ""}` : "");

/** Return what the dialog needs for each frame of a view. One request brings several frames. */
function originals(view, row) {
  let last = null;
  async function load(frame) {
    if (!(last?.start <= frame && frame < last.stop)) {
      const start = frame - (frame % view.originals_page);
      last = await getJson(row.pathOf({ part: "originals", field: view.name, start }), SLOW);
    }
    return last.pictures[frame - last.start];
  }
  const title = [view.name, `row ${row.row}`, row.class, row.place].filter(Boolean).join(" · ");
  const scaled = view.scaled ? ` · scaled down from ${view.width} × ${view.height} px` : "";
  return Array.from({ length: Math.min(view.total, MOST_STEPPED) }, (_, frame) => ({
    title: `${title}${view.total > 1 ? ` · frame ${frame}` : ""}${scaled}`,
    load: () => load(frame),
  }));
}

/** The dialog steps through a window's frames, or else through the same field of the `others` rows. */
function enlarge(view, row, frame, others) {
  if (view.total > 1) return showPictures(originals(view, row), frame);
  const alike = others.map((other) => [other.views.find(({ name }) => name === view.name), other]);
  const single = alike.filter(([own]) => own?.kind === "pictures" && own.total === 1);
  const at = single.findIndex(([own]) => own === view);
  return at < 0 ? showPictures(originals(view, row)) : showPictures(single.flatMap((pair) => originals(...pair)), at);
}

function pictures(view, row, others) {
  const thumbnail = (src, at) => {
    const frame = view.start + at;
    const alt = `${view.name} of row ${row.row}${view.total > 1 ? `, frame ${frame}` : ""}`;
    const onclick = () => enlarge(view, row, frame, others);
    return h("button.thumbnail", { onclick, title: "Open at full size", "aria-label": alt }, h("img", { src, alt }), view.total > 1 && h("span", frame));
  };
  return h(`div.frames.${view.spectrogram ? "spectrogram" : view.total > 1 ? "window" : "single"}`, view.pictures.map(thumbnail));
}

function segment(part, view, row) {
  const size = plural(part.stop - part.start, "token");
  if (part.padding) return h("div.segment.padding", h("span.note", `padding · ${size}`));
  const isNamed = "document" in part;
  const name = isNamed && h("a", { href: row.linkTo({ document: part.document }) }, `document ${part.document}${part.place ? ` · ${part.place}` : ""}`);
  const continued = part.offset > 0 ? `, from its token ${count(part.offset)}` : "";
  const stretch = ({ text, tokens, loss }) =>
    h(loss ? "mark" : view.loss_field ? "span.unlearnt" : "span", { title: plural(tokens, "token") }, text);
  return h(
    "div.segment",
    (isNamed || view.documents > 1) && h("div.note.wrap", name || "document", ` · ${size}${continued}`),
    h("p.decoded.wrap", part.stretches.map(stretch)),
  );
}

function tokens(view, row) {
  const facts = [plural(view.total, "token"), view.documents > 1 && plural(view.documents, "document"), !view.decoded && "ids, since the stream has no tokenizer"];
  const loss = view.loss_field && [" · ", h("mark", `loss on ${count(view.with_loss)}`), `, by ${view.loss_field}`];
  return h("div.tokens", view.segments.map((part) => segment(part, view, row)), h("p.note.wrap", facts.filter(Boolean).join(" · "), loss));
}

/** The place of a flat index in an array, as in "[2, 0, 10]". */
function placeOf(index, shape) {
  const place = [];
  for (const size of shape.toReversed()) place.unshift(index % size), (index = Math.floor(index / size));
  return `[${place.join(", ")}]`;
}

function grid({ values, start, columns, shape }) {
  const width = Math.min(columns, values.length);
  const line = (_, at) =>
    h("tr", h("th", placeOf(start + at * columns, shape)), values.slice(at * columns, (at + 1) * columns).map((value) => h("td", value)));
  const head = h("tr", h("th"), Array.from({ length: width }, (_, at) => h("th", `+${at}`)));
  const lines = Array.from({ length: Math.ceil(values.length / columns) }, line);
  return h("div.scroll.sheet.numbers", { tabindex: 0 }, h("table", h("thead", head), h("tbody", lines)));
}

function list({ values, shape, stop, total }) {
  if (!shape.length) return values[0];
  const form = shape.length > 1 ? ` (${shape.join("×")})` : "";
  return `[${values.join(", ")}${stop < total ? ", …" : ""}]${form}`;
}

const text = (view) => (view.null ? h("i.note", "None") : view.total ? view.text : h("i.note", "empty"));

export const isLarge = (view) => !["text", "values"].includes(view.kind);

function large(view, row, others) {
  if (view.kind === "pictures") return pictures(view, row, others);
  return view.kind === "tokens" ? tokens(view, row) : signal(view, (what) => row.pathOf({ field: view.name, ...what }));
}

const rest = ({ unit, stop, total }) => plural(total - stop, `more ${unit}`);

/** A field among many rows. What is left out is named in a link that opens it. */
export function brief(view, row, others) {
  const more = isShortened(view) && h("a.more", { href: row.linkTo({ field: view.name }) }, `${view.kind === "values" ? "" : "… "}${rest(view)}`);
  return [isLarge(view) ? large(view, row, others) : h("span.value", view.kind === "text" ? text(view) : list(view)), more && " ", more];
}

/** A field on its row's own page. */
export function atLength(view, row) {
  if (isLarge(view)) return large(view, row, []);
  if (view.kind === "values" && view.shape.length && view.total) return grid(view);
  return h("p.value.long.wrap", view.kind === "text" ? text(view) : list(view));
}
