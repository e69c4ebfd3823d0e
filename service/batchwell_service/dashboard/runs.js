// Runs: their curves and pictures. A click on a curve of steps opens that step's batch.

import { get, getJson } from "./api.js";
import { chart, thin } from "./chart.js";
import { empty, h, link } from "./dom.js";
import { count, duration, number, plural } from "./format.js";

const LISTED = 100;
const MOST_BYTES = 32 << 20; // of a longer run, the end is shown
const MOST_CHARTS = 48;
const PICTURES = 6;
const ADDRESS = ["stream", "batch_size", "world_size", "seed", "shuffle", "last", "fingerprint"];

let listed = null;
let run = null;

export async function updateRuns(query) {
  listed = await getJson(`v1/runs?limit=${LISTED}`);
  const name = query.get("run") ?? run?.name ?? listed[0]?.name;
  if (!name) return;
  const path = `v1/runs/${encodeURIComponent(name)}`;
  const about = await getJson(path).catch((error) => (error.status < 500 ? null : Promise.reject(error)));
  if (run && (run.name !== name || !about || about.bytes < run.about.bytes)) {
    run.pictures.forEach(({ url }) => URL.revokeObjectURL(url));
    run = null;
  }
  if (!about) return;
  const start = Math.max(0, about.bytes - MOST_BYTES);
  run ??= { name, start, at: start, curves: new Map(), charts: [], pictures: new Map() };
  run.about = about;
  if (about.bytes > run.at) {
    const response = await get(`${path}/metrics?after=${run.at}`, 60000);
    take(await response.text(), +response.headers.get("Batchwell-After"));
  }
  await fetchPictures(path, about.pictures);
}

function take(text, start) {
  run.at = start;
  for (const line of text.split("\n").slice(0, -1)) {
    const byte = run.at;
    run.at += line.length + 1; // the service writes ASCII
    let point;
    try {
      point = JSON.parse(line);
    } catch {
      continue; // someone has edited the file
    }
    const unit = "step" in point ? "step" : "epoch" in point ? "epoch" : "point";
    const key = `${unit} ${point.metric}`;
    if (!run.curves.has(key)) run.curves.set(key, { name: point.metric, unit, points: new Map() });
    const { points } = run.curves.get(key);
    const x = point[unit] ?? points.size;
    points.set(x, { x, y: point.value, byte, name: point.metric }); // after a resume, the later value stands
  }
  const charts = new Map();
  for (const { name, unit, points } of run.curves.values()) {
    const title = name.replace(/^val_/, "");
    const key = `${unit} ${title}`;
    if (!charts.has(key)) charts.set(key, { key, unit, lines: [] });
    const sorted = [...points.values()].sort((a, b) => a.x - b.x);
    charts.get(key).lines.push({ name, kind: name === title ? "first" : "second", points: thin(sorted), last: sorted.at(-1), first: sorted[0] });
  }
  run.charts = [...charts.values()].sort((a, b) => b.key.includes("loss") - a.key.includes("loss")).slice(0, MOST_CHARTS);
}

/** The first, the latest, and some in between. */
async function fetchPictures(path, all) {
  const stride = 2 ** Math.max(0, Math.ceil(Math.log2(all.length / (PICTURES - 1))));
  const kept = new Map();
  for (const picture of all.filter((_, at) => at % stride === 0 || at === all.length - 1)) {
    const load = async () => URL.createObjectURL(await (await get(`${path}/pictures/${picture.file}`, 60000)).blob());
    const key = `${picture.file} ${picture.bytes}`; // a resumed run sends an epoch's picture again
    kept.set(key, run.pictures.get(key) ?? { ...picture, url: await load().catch((error) => (error.status === 404 ? "" : Promise.reject(error))) });
  }
  run.pictures.forEach(({ url }, key) => kept.has(key) || URL.revokeObjectURL(url));
  run.pictures = kept;
}

function batchAt({ x, byte, name }) {
  const loader = run.about.series.findLast((series) => series.from_byte <= byte)?.loader;
  if (!loader?.stream || loader.except?.includes(name)) return null;
  return link("batches", { step: x, ...Object.fromEntries(ADDRESS.filter((key) => key in loader).map((key) => [key, loader[key]])) });
}

function curve({ key, unit, lines }) {
  const xs = [Math.min(...lines.map((line) => line.first.x)), Math.max(...lines.map((line) => line.last.x))];
  const target = (point) => (unit === "step" ? batchAt(point) : null);
  return h(
    "section.card.curve",
    { "data-key": key },
    h(
      "header",
      lines.map((line) => h(`h3.legend.${line.kind}`, h("span.wrap", line.name), h("b", number(line.last.y)))),
      target(lines[0].last) && h("span.note.push", "Click a point to see its batch"),
    ),
    chart({
      key,
      label: `${lines[0].name} by ${unit}`,
      lines,
      xs,
      xLabels: xs.map((x) => `${unit} ${count(x)}`),
      tell: ({ x, y }) => `${+y.toPrecision(5)} at ${unit} ${count(x)}`,
      target,
    }),
  );
}

export function runs(status) {
  if (!listed) return null;
  if (!listed.length) return empty("No runs yet", "A trainer's numbers and pictures appear here once it uses ", h("code", 'batchwell.Reporter("name", loader)'), ".");
  const entry = ({ name, points, updated }) =>
    h(
      "a",
      { href: link("runs", { run: name }), "aria-current": name === run?.name },
      h("b.clip", { title: name }, name),
      h("span.note", `${plural(points, "point")} · ${status.time - updated < 5 ? "live" : `${duration(status.time - updated)} ago`}`),
    );
  const picture = ({ url, epoch, step }) => {
    const place = epoch == null ? `step ${step}` : `epoch ${epoch}`;
    return h("figure", h("img", { src: url, alt: `Inputs beside outputs at ${place}` }), h("figcaption.note", place));
  };
  return h(
    "div.runs",
    h("nav.card.list", listed.map(entry)),
    run
      ? h(
          "div.curves",
          run.start > 0 && h("p.note.whole", "This run is long, so only its end is drawn."),
          run.charts.map(curve),
          run.pictures.size > 0 && h("section.card.whole", h("header", h("h3", "Input and output")), h("div.pictures", [...run.pictures.values()].map(picture))),
        )
      : empty("No such run", "Choose one from the list."),
  );
}
