// Many rows in brief: as tiles if they hold pictures, signals or tokens, and otherwise as a table.

import { brief, formOf, isLarge } from "./batch_fields.js";
import { mark } from "./batch_parts.js";
import { h } from "./dom.js";
import { plural } from "./format.js";

const MOST_LARGE = 8;
const MOST_SMALL = 6;

/** The link to a row's own page. It is the row's file and line if it has one. */
const source = (row) =>
  h("a.source", { href: row.linkTo(), "data-row": `${row.rank} ${row.row}` }, row.place ? h("code.wrap", row.place) : `Open row ${row.row}`);

function tile(row, rows) {
  const isSaid = (view) => (view.kind === "text" && view.text === row.file) || (view.name === "label" && row.class);
  const views = row.views.filter((view) => !isSaid(view));
  const [large, small] = [views.filter(isLarge).slice(0, MOST_LARGE), views.filter((view) => !isLarge(view)).slice(0, MOST_SMALL)];
  const hidden = views.length - large.length - small.length;
  const isNamed = large.length > 1 || large[0]?.kind !== "pictures";
  const part = (view) => h(`div.part.${isSingle(view) ? "" : "broad"}`, isNamed && h("h3.wrap", view.name), brief(view, row, rows));
  const title = [row.origin, row.class].filter(Boolean).join(": ");
  return h(
    "figure.sample",
    h("div.parts", large.map(part)),
    h(
      "figcaption",
      h("div.heading", h("b.wrap", title), mark(row), h("span.note", { title: `Row ${row.row} has the id ${row.id}` }, `#${row.id}`)),
      source(row),
      small.map((view) => h("div.note.wrap", `${view.name}: `, brief(view, row, rows))),
      hidden > 0 && h("a.more", { href: row.linkTo() }, `… ${plural(hidden, "more field")}`),
    ),
  );
}

const isSingle = (view) => view.kind === "pictures" && view.total === 1 && !view.spectrogram;

function tiles(rows) {
  const large = rows.map((row) => row.views.filter(isLarge));
  const has = (test) => large.some((views) => views.some(test));
  const most = Math.max(...large.map((views) => views.length));
  const isLong = has((view) => view.kind === "tokens" || (view.kind === "pictures" && view.total > 1));
  const layout = isLong || most > 4 ? "long" : most > 1 || has((view) => !isSingle(view)) ? "medium" : "small";
  return h(`div.samples.${layout}`, rows.map((row) => tile(row, rows)));
}

function table(rows) {
  const head = (view) => h("th", view.name, h("span.form", view.dtype ?? ""));
  const hasOrigin = rows[0].origin !== null;
  const line = (row) =>
    h(
      "tr",
      h("th", h("a", { href: row.linkTo(), title: `Open row ${row.row}` }, row.row), " ", mark(row)),
      h("td", row.id),
      hasOrigin && h("td", row.origin),
      h("td", source(row)),
      row.views.map((view) => h(`td.${view.total > 80 && view.kind === "text" ? "prose" : ""}`, brief(view, row, rows))),
    );
  const heads = h("tr", h("th", "Row"), h("th", "Id"), hasOrigin && h("th", "Origin"), h("th", "Source"), rows[0].views.map(head));
  return h("div.scroll.sheet", { tabindex: 0, role: "region", "aria-label": "Rows" }, h("table", h("thead", heads), h("tbody", rows.map(line))));
}

/** `whole` are the views of the fields that have no row for each sample. */
export function rowList(rows, whole) {
  const shared = (view) => h("div.part", h("h3.wrap", h("b", view.name), ` ${formOf(view)} · of the whole batch`), brief(view, rows[0], []));
  return [whole.map(shared), rows.some((row) => row.views.some(isLarge)) ? tiles(rows) : table(rows)];
}
