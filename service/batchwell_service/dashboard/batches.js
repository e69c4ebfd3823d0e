// The batch browser: any step's rows, built again from its address.
// Each rank's batch is asked for as that rank would ask. One large batch can differ from the ranks' batches joined.

import { addressForm, addressOf, titleOf } from "./batch_address.js";
import { rowOf } from "./batch_fields.js";
import { failure, once } from "./batch_parts.js";
import { ask, beginDrawing, forgetAnswers, viewPath } from "./batch_requests.js";
import { rowPage } from "./batch_row.js";
import { rowList } from "./batch_rows.js";
import { empty, h, link } from "./dom.js";
import { count, plural, sum } from "./format.js";
import { pager } from "./pager.js";

const MOST_ROWS = 256; // on a page, over all its ranks
const MOST_RANKS = 8;

let paging = { series: null }; // the first rank, the first field, and each rank's first row
let shown = null; // the last whole page, which stays while the next is built
let opened = null; // the row whose own page was open

function ranksOf({ rank, world_size }) {
  if (rank !== undefined) return { ranks: [rank] };
  const total = /^[1-9]\d{0,6}$/.test(world_size) ? +world_size : 1; // the service says what is wrong with another
  const span = { unit: "rank", start: paging.rank, stop: Math.min(total, paging.rank + MOST_RANKS), total, page: MOST_RANKS };
  return { span, ranks: Array.from({ length: span.stop - span.start }, (_, at) => String(span.start + at)) };
}

function askForPage(chosen) {
  const { address } = chosen;
  const { span, ranks } = ranksOf(address);
  const rows = Math.floor(MOST_ROWS / ranks.length);
  const pathOf = (rank) => viewPath({ ...address, rank }, { row: paging.rows.get(rank) ?? 0, rows, start: paging.field });
  return { chosen, span, parts: ranks.map((rank) => ({ rank, ...ask(pathOf(rank)) })) };
}

function rankRows({ rank, value: batch, error, key }, chosen) {
  const isOneOfMany = chosen.address.world_size !== "1";
  const title = isOneOfMany && h("h3", h("b", `Rank ${rank}`), batch && ` · ${plural(batch.size, "row")}`);
  if (!batch) return h("section.rank", { "data-key": rank }, h("header", title), failure(error));
  const [start, page] = [batch.rows[0].row, batch.rows.length];
  const rows = pager({ unit: "row", start, stop: start + page, total: batch.size, page: Math.max(page, paging.sizes.get(rank) ?? 0) }, (row) => {
    paging.sizes.set(rank, page);
    paging.rows.set(rank, row);
  });
  // A link to a field opens the row at the fields that are shown here.
  const linked = batch.fields.start ? { ...chosen, given: { ...chosen.given, fields_from: batch.fields.start } } : chosen;
  return h(
    "section.rank",
    { "data-key": rank },
    (title || rows) && h("header", title, rows),
    once("div.rows", `${key} ${JSON.stringify(chosen.given)}`, () => rowList(batch.rows.map((row) => rowOf(row, linked, rank)), batch.whole)),
  );
}

function summary({ chosen: { address }, parts }, batch) {
  const rows = plural(sum(parts, ({ value }) => value?.size ?? 0), "row");
  if (address.world_size === "1") return `epoch ${count(batch.epoch)} · ${rows}`;
  const isAll = parts.filter(({ value }) => value).length === +address.world_size;
  const ranks = count(address.world_size);
  const which = parts.length === 1 ? `rank ${parts[0].rank} of ${ranks}` : `${parts.filter(({ value }) => value).length} of ${ranks} ranks`;
  return `epoch ${count(batch.epoch)} · ${isAll ? `the global batch: ${rows} on ${ranks} ranks` : `only ${which}: ${rows}`}`;
}

function refusal({ given: { fingerprint, ...others } }, error) {
  const isChanged = error.status === 409 && fingerprint;
  return h("section.card", failure(error), isChanged && h("a", { href: link("batches", others) }, "Show this step of the stream as it is served today"));
}

/** Put the focus back on the row whose own page the user has left. */
function returnTo(row) {
  [...document.querySelectorAll("[data-row]")].find((node) => node.dataset.row === row)?.focus();
}

function stepPage(chosen) {
  const { step, ...rest } = chosen.address;
  if (paging.series !== JSON.stringify(rest)) paging = { series: JSON.stringify(rest), rank: 0, field: 0 };
  if (paging.step !== step) Object.assign(paging, { step, rows: new Map(), sizes: new Map() });
  const page = askForPage(chosen);
  // While a request is tried again, the rows stay on the page, and with them the focus.
  const retried = page.parts.find(({ error }) => error?.isTransient)?.error;
  const built = page.parts.filter(({ value, error }) => value || (error && !error.isTransient)).length;
  const isReady = built === page.parts.length;
  if (isReady) shown = page;
  const progress = page.parts.length > 1 ? `Building it… ${built} of ${page.parts.length} ranks` : "Building it…";
  const batch = shown?.parts.find(({ value }) => value)?.value;
  if (!batch) return isReady || retried ? refusal(chosen, retried ?? page.parts[0].error) : empty(progress);
  if (isReady && opened) setTimeout(returnTo, 0, opened), (opened = null);
  return h(
    "section.card.step",
    { "aria-busy": !isReady },
    h(
      "header",
      h("h2", titleOf(batch, shown.chosen.address)),
      h("span.note", { role: "status" }, isReady ? summary(shown, batch) : progress),
      shown.span && pager(shown.span, (rank) => (paging.rank = rank)),
      pager(batch.fields, (field) => (paging.field = field)),
    ),
    retried && failure(retried),
    h(`div.ranks.${isReady ? "" : "stale"}`, shown.parts.map((part) => rankRows(part, shown.chosen))),
  );
}

export function batches(status, query) {
  const streams = status.streams.filter((stream) => stream.samples);
  if (!streams.length) return empty("No batches to browse", "Only a stream with an index can build a step again.");
  const chosen = addressOf(query, streams);
  beginDrawing(JSON.stringify([status.started, status.reloads, streams.map(({ fingerprint }) => fingerprint)]));
  if (query.has("row")) opened = `${query.get("of_rank") ?? chosen.address.rank ?? 0} ${query.get("row")}`;
  return [addressForm(streams, chosen, forgetAnswers), query.has("row") ? rowPage(chosen, query) : stepPage(chosen)];
}
