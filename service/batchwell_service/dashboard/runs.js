// Runs: their charts and pictures. The service reads the logs and thins the curves, so the page's work is bounded.
// The filter, the page and the zoom are in the address, so that the way back from a batch leads to the same view.

import { getJson, SLOW } from "./api.js";
import { empty, h, link, redraw } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { pager } from "./pager.js";
import { prepareChart, runChart } from "./run_chart.js";
import { fetchPictures, pictureCards } from "./run_pictures.js";

const LISTED = 100;
const VIEW = ["filter", "start", "unit", "from", "to"];

let limit = LISTED;
let listed = null;
let run = null;
let isLoading = false;
let visits = 0; // a new address needs a new filter field, since a field keeps what was typed in it

addEventListener("hashchange", () => visits++);

const currentQuery = () => new URLSearchParams(location.hash.replace(/^[^?]*\??/, ""));

export async function updateRuns(query) {
  const latest = await getJson(`v1/runs?limit=${limit + 1}`); // one more tells whether the list is whole
  const name = query.get("run") ?? run?.name ?? latest[0]?.name;
  const path = `v1/runs/${encodeURIComponent(name)}`;
  const about = name && (await getJson(path).catch((error) => (error.status < 500 ? null : Promise.reject(error))));
  listed = latest; // only now, or a drawing in between would say that there is no such run
  if (run && (run.name !== name || !about)) {
    run.pictures.forEach((url) => URL.revokeObjectURL(url));
    run = null;
  }
  if (!about) return;
  run ??= { name, path, pictures: new Map() };
  run.about = about;
  loadCharts();
  run.pictures = await fetchPictures(path, about, run.pictures);
}

/** Asks until the charts are those of the address and of the run's latest points. A long run takes several answers. */
async function loadCharts() {
  if (isLoading) return;
  isLoading = true;
  while (run && location.hash.startsWith("#runs")) {
    const [asked, view] = [run, new URLSearchParams([...currentQuery()].filter(([key]) => VIEW.includes(key)))];
    const version = `${view} ${asked.about.bytes} ${asked.about.updated}`;
    if (asked.version === version) break;
    try {
      const page = await getJson(`${asked.path}/charts?${view}`, SLOW);
      Object.assign(asked, { page, charts: page.charts.map(prepareChart), error: null, version: page.read < 1 ? null : version });
    } catch (error) {
      Object.assign(asked, { error: error.status ? error.message : "The charts did not arrive. This page keeps trying.", version: null });
      break;
    } finally {
      redraw();
    }
  }
  isLoading = false;
}

/** Changes parts of the address. This adds nothing to the browser's history. */
function show(changes) {
  const query = Object.entries({ ...Object.fromEntries(currentQuery()), run: run.name, ...changes });
  history.replaceState(null, "", link("runs", query.filter(([, value]) => value != null && value !== "")));
  loadCharts();
  redraw();
}

const zoom = (unit, range) => show({ unit: range && unit, from: range?.[0], to: range?.[1] });

function chartPager({ start, matching, total, page_size: page, charts }) {
  const span = { unit: "chart", start, stop: start + charts.length, total: matching, page };
  const all = matching < total ? `${count(matching)} of ${plural(total, "chart")}` : plural(total, "chart");
  const pages = pager(span, (to) => show({ start: to }), 1);
  return [(!pages || matching < total) && h("span.note", all), pages];
}

function heading({ name, page, error }, query) {
  const oninput = (event) => show({ filter: event.target.value, start: null });
  const filter = { type: "search", name: "filter", "aria-label": "Filter charts", placeholder: "Filter charts", maxlength: 128 };
  return h(
    "section.card.whole.run-head",
    { "data-key": `${visits} ${name}` },
    h("header", h("h2", name), page?.total > 0 && [h("input.push", { ...filter, value: query.get("filter"), oninput }), chartPager(page)]),
    page?.total > 0 && h("p.note", "Click a point for its batch, and drag to zoom. With the keyboard, ← and → choose a point, Enter opens it, and + and − zoom."),
    query.has("unit") && h("p", `Zoomed in on the charts by ${query.get("unit")}. `, h("button.plain", { onclick: () => zoom(null, null) }, "Show the whole run")),
    !error && !(page?.read >= 1) && h("p.note.reading", { role: "status" }, `Reading the run… ${page ? percent(Math.floor(page.read * 100) / 100) : ""}`),
    page?.unreadable > 0 && h("p.error", `${plural(page.unreadable, "line")} of this run's files could not be read.`),
    error && h("p.error.wrap", { role: "alert" }, error),
  );
}

function list(time) {
  const entry = ({ name, points, updated }) =>
    h(
      "a",
      { href: link("runs", { run: name }), "aria-current": name === run?.name, "data-key": name },
      h("b.wrap", name),
      h("span.note", `${plural(points, "point")} · ${time - updated < 5 ? "live" : `${duration(time - updated)} ago`}`),
    );
  const more = listed.length > limit && h("button.plain", { onclick: () => ((limit *= 4), redraw()) }, `These are the latest ${count(limit)}. Show more`);
  return h("nav.card.list", { "aria-label": "List of runs" }, listed.slice(0, limit).map(entry), more);
}

export function runs(status, query) {
  if (!listed) return null;
  if (!listed.length) return empty("No runs yet", "A trainer's numbers and pictures appear here once it uses ", h("code", 'batchwell.Reporter("name", loader)'), ".");
  return h(
    "div.runs",
    list(status.time),
    run
      ? h(
          "div.curves",
          heading(run, query),
          run.charts?.map((chart) => runChart(run.path, chart, zoom)),
          run.page?.matching > run.page?.page_size && h("div.whole.last-pager", chartPager(run.page)),
          pictureCards(run),
        )
      : empty("No such run", "Choose one from the list."),
  );
}
