// One row's own page: where it came from, and each of its fields at length.

import { streamPath } from "./api.js";
import { titleOf } from "./batch_address.js";
import { atLength, formOf, rowOf } from "./batch_fields.js";
import { failure, mark, once } from "./batch_parts.js";
import { ask, viewPath } from "./batch_requests.js";
import { empty, h, link, redraw } from "./dom.js";
import { count } from "./format.js";
import { pager } from "./pager.js";

const KIND_NAMES = { pictures: "Picture", signal: "Plot", tokens: "Text", values: "Values" };
const PLACE_NAMES = { file: "File", manifest: "Manifest", line: "Line", row: "Row in the file", token: "First token", key: "Key" };

// What the user has chosen on this page: the first field, and for each field its kind and first item.
let choices = { path: null };

/** Where a sample lies, and where the epoch serves it. In a packed row, the sample is one of its documents. */
function whereabouts(row, batch, address, id) {
  const query = { epoch: batch.epoch, seed: address.seed, shuffle: address.shuffle, origin: row.origin };
  const stated = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const { value, error } = ask(`${streamPath(address.stream)}/samples/${encodeURIComponent(id)}?${stated}`);
  if (!value) return error ? failure(error) : h("p.note", "Looking it up…");
  const positions = `${value.offsets.join(", ") || "none"}${value.truncated ? ", and more" : ""}${value.excluded ? " (excluded)" : ""}`;
  const facts = [
    [row.packed ? "Document" : "Id", value.id],
    ["Origin", value.origin],
    ...Object.entries(PLACE_NAMES).map(([key, name]) => [name, value[key]]),
    ["In the packed rows", value.rows?.join(", ")],
    [`Positions in epoch ${count(batch.epoch)}`, positions],
  ];
  return h("dl.whereabouts", facts.filter(([, fact]) => fact != null).map(([name, fact]) => h("div", h("dt.note", name), h("dd.wrap", fact))));
}

function field(first, row, key, isWhole) {
  const chosen = choices.fields.get(first.name) ?? { part: first.kind, start: 0 };
  const isFirst = chosen.part === first.kind && chosen.start === 0;
  const answer = isFirst ? { value: first, key } : ask(row.pathOf({ field: first.name, ...chosen }));
  if (answer.value) choices.shown.set(first.name, answer);
  const shown = choices.shown.get(first.name); // stays while the next part loads
  const choose = (part, start) => (choices.fields.set(first.name, { part, start }), redraw());
  const kind = (part) => h("button.minor", { "aria-pressed": String(part === chosen.part), onclick: () => choose(part, 0) }, KIND_NAMES[part]);
  const isShort = first.kinds.length === 1 && first.total <= (first.kind === "text" ? 60 : 1);
  return h(
    `section.field.${isShort ? "short" : ""}`,
    { "data-key": first.name, tabindex: -1 },
    h(
      "header",
      h("h3.wrap", h("b", first.name), ` ${formOf(first)}${isWhole ? " · of the whole batch" : ""}`),
      first.kinds.length > 1 && h("span.kinds", first.kinds.map(kind)),
      pager(shown.value, (start) => choose(shown.value.kind, start)),
    ),
    answer.error && failure(answer.error),
    once(`div.body.${answer.value ? "" : "stale"}`, `${shown.key} ${first.name}`, () => atLength(shown.value, row)),
  );
}

/** Bring the field that a link names into view, or else the top of the page. */
function reveal(name) {
  const named = [...document.querySelectorAll(".field")].find((node) => node.dataset.key === name);
  if (!named) return scrollTo(0, 0);
  named.focus({ preventScroll: true });
  named.scrollIntoView({ block: "nearest" });
}

export function rowPage(chosen, query) {
  const { given, address } = chosen;
  const [rank, number] = [query.get("of_rank") ?? address.rank ?? "0", query.get("row")];
  const path = viewPath({ ...address, rank }, { part: "row", row: number });
  if (choices.path !== path) choices = { path, start: +query.get("fields_from") || 0, fields: new Map(), shown: new Map() };
  const { value: batch, error, key } = ask(`${path}&start=${choices.start}`);
  const back = h("a.button", { href: link("batches", given) }, "All rows");
  if (error) return h("section.card", h("header", back), failure(error));
  const step = (by, text, title) => {
    const row = Math.max(0, Math.min((batch?.size ?? Infinity) - 1, +number + by));
    return h("a.button", { href: link("batches", { ...given, row, ...(query.has("of_rank") && { of_rank: rank }) }), title }, text);
  };
  const title = h("h2", `Row ${number}${address.world_size === "1" ? "" : ` of rank ${rank}`}`);
  const steps = h("span.push", step(-1, "←", "The row before"), " ", step(1, "→", "The next row"));
  if (!batch) return h("section.card.row", h("header", back, title, steps), empty("Building it…"));
  const row = rowOf(batch.rows[0], chosen, rank);
  const sample = row.packed ? query.get("document") : row.id;
  if (choices.revealed !== location.hash) setTimeout(reveal, 0, query.get("field"));
  choices.revealed = location.hash;
  const about = [titleOf(batch, address), row.class, row.packed && `packed row #${row.id}`].filter(Boolean).join(" · ");
  return h(
    "section.card.row",
    h("header", back, title, mark(row), h("span.note.wrap", about), steps),
    sample !== null && whereabouts(row, batch, address, sample),
    pager(batch.fields, (start) => (choices.start = start)),
    h("div.fields", row.views.map((view) => field(view, row, key, false)), batch.whole.map((view) => field(view, row, key, true))),
  );
}
