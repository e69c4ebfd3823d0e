// The batch browser: any step's rows, built again from its address.

import { getJson } from "./api.js";
import { empty, h, link, redraw, table } from "./dom.js";
import { count, plural } from "./format.js";

const MOST_ROWS = 256;
const BUILD_TIME = 300000;

let shown = { path: null };

function choices(query, status) {
  const streams = status.streams.filter((stream) => stream.samples);
  const stream = streams.find(({ name }) => name === query.get("stream")) ?? streams[0];
  const usual = stream && { stream: stream.name, step: "0", ...(stream.batch_size && { batch_size: stream.batch_size }), world_size: "1", seed: stream.seed };
  return { streams, chosen: stream && { ...usual, ...Object.fromEntries(query) } };
}

/** Without a rank, all ranks' rows are shown together, if there are not too many. Buckets have no batch size to add up. */
function pathOf({ stream, step, ...address }) {
  if (!address.rank) {
    const whole = address.batch_size * address.world_size;
    Object.assign(address, address.batch_size && whole <= MOST_ROWS ? { batch_size: whole, world_size: 1 } : {}, { rank: 0 });
  }
  const query = new URLSearchParams({ ...address, format: "json" });
  return [`v1/streams/${encodeURIComponent(stream)}/batches/${encodeURIComponent(step)}?${query}`, address];
}

function load(path) {
  const asked = (shown = { path, batch: shown.batch, isLoading: true });
  getJson(path, BUILD_TIME)
    .then((batch) => ({ batch }), (error) => ({ batch: null, error: error.status ? error.message : "The service did not answer." }))
    .then((outcome) => {
      Object.assign(asked, outcome, { isLoading: false });
      redraw();
    });
}

function form(streams, chosen) {
  const go = (event) => {
    event.preventDefault();
    const typed = [...new FormData(event.currentTarget)].map(([name, value]) => [name, value.trim()]);
    const isSame = typed[0][1] === chosen.stream;
    const all = isSame ? Object.entries({ ...chosen, ...Object.fromEntries(typed) }) : typed.slice(0, 2);
    shown.path = null; // so that Show also tries again
    location.hash = link("batches", all.filter(([, value]) => value !== ""));
    redraw();
  };
  const field = (name, title, placeholder) => h("label", title, h("input", { name, value: chosen[name] ?? "", inputmode: "numeric", placeholder }));
  const step = (by, text, title) => h("a.button", { href: link("batches", { ...chosen, step: Math.max(0, +chosen.step + by || 0) }), title }, text);
  const submit = (event) => event.currentTarget.form.requestSubmit();
  return h(
    "form.card.address",
    { onsubmit: go, "data-key": JSON.stringify(chosen) },
    h("label", "Stream", h("select", { name: "stream", onchange: submit }, streams.map(({ name }) => h("option", { selected: name === chosen.stream }, name)))),
    field("step", "Step"),
    streams.find(({ name }) => name === chosen.stream)?.batch_size !== null && field("batch_size", "Batch size"),
    field("world_size", "Ranks"),
    field("rank", "Rank", "all"),
    field("seed", "Seed"),
    h("button", "Show"),
    h("span.push", step(-1, "←", "The step before"), " ", step(1, "→", "The next step")),
  );
}

const mark = (row) => !row.valid && h("span.badge.warn", row.replaced ? "stand-in" : "filler");

function tile(row) {
  const others = Object.entries(row.fields).filter(([name, text]) => text !== row.file && !(name === "label" && row.class));
  return h(
    "figure.sample",
    h("img", { src: row.picture, alt: row.class ?? `Sample ${row.id}` }),
    h(
      "figcaption",
      h("div.split", h("b.clip", { title: row.class }, row.class ?? row.origin ?? ""), mark(row), h("span.note", `#${row.id}`)),
      row.file && h("code.wrap", row.file),
      others.slice(0, 4).map(([name, text]) => h("span.note.clip", { title: text }, `${name}: ${text}`)),
    ),
  );
}

function rows({ rows, pictured }) {
  if (pictured.length) return h("div.samples", rows.map(tile));
  const names = Object.keys(rows[0].fields);
  return table(["Id", ...names, "File"], rows.map((row) => [[`${row.id} `, mark(row)], ...names.map((name) => row.fields[name]), h("code", row.file ?? "")]));
}

export function batches(status, query) {
  const { streams, chosen } = choices(query, status);
  if (!chosen) return empty("No batches to browse", "Only a stream with an index can build a step again.");
  const [path, address] = pathOf(chosen);
  if (shown.path !== path) load(path);
  const { batch, error, isLoading } = shown;
  const part = batch?.rows.length < batch?.size ? `, the first ${batch.rows.length} shown` : "";
  const rank = address.world_size > 1 ? ` · rank ${address.rank}` : "";
  return [
    form(streams, chosen),
    error && h("section.card", h("pre.error.wrap", error)),
    !batch && isLoading && empty("Building it…"),
    batch &&
      h(
        `section.card.${isLoading ? "stale" : ""}`,
        h("header", h("h2", `${batch.stream}, step ${count(batch.step)}`), h("span.note", `epoch ${batch.epoch}${rank} · ${plural(batch.size, "row")}${part}`)),
        rows(batch),
      ),
  ];
}
