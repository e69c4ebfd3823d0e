// A stream's bad samples: a list that the service searches and pages, and the file and config lines that exclude them.

import { get } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, plural } from "./format.js";

const PAGE = 20;
const TIMEOUT = 120_000;
const CHILDREN_SHOWN = 12;

const lists = new Map(); // by stream: what the reader has asked for, and the service's last answer

function listOf({ name }) {
  if (!lists.has(name)) lists.set(name, { isOpen: false, search: "", offset: 0, rows: null, total: 0, asked: null });
  return lists.get(name);
}

const route = (stream, query) => `v1/streams/${encodeURIComponent(stream.name)}/errors?${new URLSearchParams(query)}`;

/** Fetches the page if it may have changed. One request runs at a time, so fast typing does not pile them up. */
async function refresh(stream, list, started) {
  const { search, offset } = list;
  const wanted = JSON.stringify([started, stream.fingerprint, stream.bad_samples, stream.left_out, search, offset]);
  if (list.isLoading || list.asked === wanted) return;
  Object.assign(list, { isLoading: true, asked: wanted });
  try {
    const response = await get(route(stream, { search, offset, limit: PAGE }), TIMEOUT);
    const [rows, total] = [await response.json(), Number(response.headers.get("Batchwell-Total"))];
    Object.assign(list, { rows, total, shownFrom: offset, problem: null });
    if (offset && offset >= total) list.offset = 0;
  } catch (error) {
    list.problem = `The list could not be loaded: ${error.message}`;
    setTimeout(() => (list.asked = null), 2000);
  }
  list.isLoading = false;
  redraw();
}

export function badSamples(stream, status) {
  const [list, all] = [listOf(stream), stream.bad_samples + stream.left_out];
  if (!all) return null;
  if (list.isOpen) refresh(stream, list, status.started);
  const toggle = (event) => ((list.isOpen = event.currentTarget.open), redraw());
  return h(
    "details.bad",
    { ontoggle: toggle, open: list.isOpen && "" },
    h("summary", h("b", plural(all, "bad sample")), allowance(stream)),
    list.isOpen && h("div.bad-body", tools(list), list.problem && h("p.error.wrap", list.problem), rows(list), excluding(stream, list)),
  );
}

function allowance({ bad_samples: failed, left_out: leftOut, max_bad: most, on_error: onError }) {
  const measured = leftOut > 0 && h("span.note", `${count(leftOut)} left out by measuring`);
  if (!failed) return measured;
  if (onError !== "skip") return [h("span.note", `on_error is "${onError}", so each one stops a trainer`), measured];
  if (failed > most) return [h("span.badge.down", `Past max_bad of ${count(most)}: no more are skipped`), measured];
  return [h(failed > 0.8 * most ? "span.badge.warn" : "span.note", `${count(failed)} of the ${count(most)} that max_bad allows`), measured];
}

function tools(list) {
  const type = (event) => (Object.assign(list, { search: event.currentTarget.value, offset: 0 }), redraw());
  const last = Math.max(0, Math.ceil(list.total / PAGE) - 1) * PAGE;
  const turn = (label, sign, offset) =>
    h("button.page", { "aria-label": label, disabled: offset === list.offset && "", onclick: () => ((list.offset = offset), redraw()) }, sign);
  const range = list.rows?.length ? `${count(list.shownFrom + 1)}–${count(list.shownFrom + list.rows.length)} of ${count(list.total)}` : "";
  return h(
    "div.bad-tools",
    h("input", { type: "search", "aria-label": "Search bad samples", placeholder: "Search files, ids and reasons", maxlength: 200, value: list.search, oninput: type }),
    h("span.note.push.range", { role: "status" }, range),
    last > 0 &&
      h(
        "span.pages",
        turn("First page", "«", 0),
        turn("Previous page", "‹", Math.max(0, list.offset - PAGE)),
        turn("Next page", "›", Math.min(last, list.offset + PAGE)),
        turn("Last page", "»", last),
      ),
  );
}

function rows(list) {
  if (!list.rows?.length) return h("p.note", list.rows ? "No bad sample matches." : "Loading…");
  const row = (bad) =>
    h(
      "li",
      h("span.note", bad.origin ? `${bad.origin}, id ${bad.id}` : `id ${bad.id}`),
      bad.file ? h("code.wrap", bad.file) : h("span.note", "no file"),
      h("span.wrap", { title: bad.message }, bad.reason || "Too many are listed to keep its reason.", remark(bad)),
    );
  return h("ol.bad-list", list.rows.map(row));
}

function remark(bad) {
  if (bad.left_out) return h("span.note", " · left out by measuring");
  return bad.exclude === null && h("span.note", " · not in the download, since excluding it would not remove the cause");
}

/** The name has the count, since overwriting a file that a run has used would change that run's past. */
const fileName = (stream, child, size) => `${[stream.name, child].filter(Boolean).join("-").replace(/[^\w-]/g, "_")}-bad-${size}.txt`;

async function download(stream, list, child, name) {
  try {
    const response = await get(route(stream, { format: "exclude", ...(child && { origin: child }) }), TIMEOUT);
    const url = URL.createObjectURL(await response.blob());
    h("a", { href: url, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(url), TIMEOUT);
  } catch (error) {
    list.problem = `The download failed: ${error.message}`;
    redraw();
  }
}

const tomlKey = (name) => (/^[\w-]+$/.test(name) ? name : JSON.stringify(name));

/** A stopped run goes on from the batch that failed. For a running one, this is an epoch that it has not been given. */
function changeStart({ trouble, reached, changes }) {
  const { epoch, offset } = trouble?.position ?? { epoch: reached.epoch + 1, offset: 0 };
  const last = changes.findLast(({ kind }) => kind === "change" || kind === "exclusion");
  const isBeforeLast = last && (epoch - last.epoch || offset - last.offset) <= 0;
  return { epoch, offset, order: isBeforeLast ? " Keep the entries in order, and join two that have one start." : "" };
}

function excluding(stream, list) {
  const files = Object.entries(stream.excludable).map(([child, size]) => ({ child, size, name: fileName(stream, child, size) }));
  if (!files.length) return null;
  const shown = files.sort((a, b) => b.size - a.size).slice(0, CHILDREN_SHOWN);
  const byChild = shown.map(({ child, name }) => `${tomlKey(child)} = "${name}"`);
  const line = `exclude = ${stream.mix ? `{ ${byChild.join(", ")} }` : `"${shown[0].name}"`}`;
  const [table, { epoch, offset, order }] = [`streams.${tomlKey(stream.name)}`, changeStart(stream)];
  const button = ({ child, name }) =>
    h("button", { "data-key": child, onclick: () => download(stream, list, child, name) }, child ? `Download for ${child}` : "Download for exclude");
  const recipe = (title, lines, note) => h("div.recipe", h("h3", title), h("pre", lines.filter(Boolean).join("\n")), h("p.note", note));
  const isStopped = Boolean(stream.trouble?.position);
  return h(
    "div.excluding",
    h(
      "div.bad-tools",
      shown.map(button),
      h("span.note", "It has all that were found so far. Save it beside the config."),
      files.length > shown.length && h("span.note", `Only the ${shown.length} children with the most are offered here.`),
    ),
    h(
      "div.recipes",
      recipe("For a new run", [`[${table}]`, line], "Add the line to the stream's table. Its fingerprint changes, so saved states will not load."),
      (epoch > 0 || offset > 0) &&
        recipe(
          isStopped ? "To resume the stopped run" : "For a run under way",
          [`[[${table}.changes]]`, `epoch = ${epoch}`, offset && `offset = ${offset}`, line],
          `Then ${isStopped ? "restart the service" : "run batchwell reload"}. Saved states still load.${order}`,
        ),
    ),
  );
}
