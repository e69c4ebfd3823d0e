// A stream's bad samples: a list that the service searches and pages, and the file and config lines that exclude them.

import { get, getBlobUrl, reasonOf, SLOW, streamPath } from "./api.js";
import { h, redraw, wholeError } from "./dom.js";
import { count, plural, sum } from "./format.js";
import { pager } from "./pager.js";

const PAGE = 20;
const CHILDREN_SHOWN = 12;
const NEW_RUN_NOTE =
  "Add the line to the stream's table. If it has an exclude already, put those items in the file too. " +
  "Its fingerprint changes, so saved states will not load.";

const lists = new Map(); // by stream: what the reader has asked for, and the service's last answer

function listOf({ name }) {
  if (!lists.has(name)) lists.set(name, { isOpen: false, search: "", offset: 0, rows: null, total: 0, asked: null });
  return lists.get(name);
}

const route = (stream, query) => `${streamPath(stream.name)}/errors?${new URLSearchParams(query)}`;

/** Fetches the page if it may have changed. One request runs at a time, so fast typing does not pile them up. */
async function refresh(stream, list, started) {
  const { search, offset } = list;
  const wanted = JSON.stringify([started, stream.fingerprint, stream.bad_samples, stream.left_out, stream.excluded, search, offset]);
  if (list.isLoading || list.asked === wanted) return;
  Object.assign(list, { isLoading: true, asked: wanted });
  try {
    const response = await get(route(stream, { search, offset, limit: PAGE }), SLOW);
    const [rows, total] = [await response.json(), Number(response.headers.get("Batchwell-Total"))];
    Object.assign(list, { rows, total, shownFrom: offset, searched: search, problem: null });
    if (offset && offset >= total) list.offset = 0;
  } catch (error) {
    list.problem = `The list could not be loaded. ${reasonOf(error)}`;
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
    h("summary", h("b", plural(all, "bad sample")), allowance(stream, status), stream.excluded > 0 && h("span.badge.good", `${count(stream.excluded)} excluded`)),
    list.isOpen && h("div.bad-body", tools(list), list.problem && h("p.error.wrap", list.problem), rows(list), excluding(stream, list, status)),
  );
}

const isChildOf = ({ mix }, stream) => mix?.children.some(({ name }) => name === stream.name);

/** A mix also skips the bad samples of those children that skip their own, within its own max_bad. */
function allowance(stream, status) {
  const { bad_samples: failed, left_out: leftOut, max_bad: most, on_error: onError } = stream;
  const measured = leftOut > 0 && h("span.note", `${count(leftOut)} left out by measuring`);
  if (!failed) return measured;
  const children = onError === "skip" ? [] : status.streams.filter((each) => isChildOf(stream, each));
  const failing = children.filter((child) => child.on_error !== "skip");
  if (onError !== "skip" && failing.length === children.length) {
    return [h("span.note", `on_error is "${onError}", so each one stops a trainer`), measured];
  }
  if (failed > most) return [h("span.badge.down", `Past max_bad of ${count(most)}: no more are skipped`), measured];
  const used = h(failed > 0.8 * most ? "span.badge.warn" : "span.note", `${count(failed)} of the ${count(most)} that max_bad allows`);
  return [used, failing.length > 0 && h("span.note", 'Only children with on_error = "skip" skip theirs'), measured];
}

function tools(list) {
  const type = (event) => (Object.assign(list, { search: event.currentTarget.value, offset: 0 }), redraw());
  const span = list.rows?.length && { unit: "sample", start: list.shownFrom, stop: list.shownFrom + list.rows.length, total: list.total, page: PAGE };
  return h(
    "div.bad-tools",
    h("input", { type: "search", "aria-label": "Search bad samples", placeholder: "Search files, ids and reasons", maxlength: 200, value: list.search, oninput: type }),
    h("span.note", { role: "status" }, list.searched && plural(list.total, "match", "matches")),
    span ? pager(span, (offset) => (list.offset = offset), 1) : null,
  );
}

function rows(list) {
  if (!list.rows?.length) return h("p.note", list.rows ? "No bad sample matches." : "Loading…");
  const row = (bad) =>
    h(
      "li",
      { "data-key": `${bad.origin} ${bad.id}` },
      h("span.note", bad.origin ? `${bad.origin}, id ${bad.id}` : `id ${bad.id}`),
      bad.file ? h("code.wrap", bad.file) : h("span.note", "no file"),
      h("div.wrap", bad.reason || "Too many are listed to keep its reason.", remark(bad), wholeError(bad.message)),
    );
  return h("ol.bad-list", list.rows.map(row));
}

function remark(bad) {
  if (bad.excluded) return h("span.note", " · excluded");
  if (bad.left_out) return h("span.note", " · left out by measuring");
  return bad.exclude === null && h("span.note", " · not in the download, since excluding it would not remove the cause");
}

/** The name has the count, since overwriting a file that a run has used would change that run's past. */
const fileName = (stream, child, size) => `${[stream.name, child].filter(Boolean).join("-").replace(/[^\w-]/g, "_")}-bad-${size}.txt`;

async function download(stream, list, child, name) {
  try {
    const url = await getBlobUrl(route(stream, { format: "exclude", ...(child && { origin: child }) }));
    h("a", { href: url, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(url), SLOW);
  } catch (error) {
    list.problem = `The download failed. ${reasonOf(error)}`;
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

function excluding(stream, list, status) {
  const files = Object.entries(stream.excludable).map(([child, size]) => ({ child, size, name: fileName(stream, child, size) }));
  if (!files.length) return null;
  if (stream.excluded >= sum(files, ({ size }) => size)) return h("p.note", "The config excludes these already.");
  const shown = files.sort((a, b) => b.size - a.size).slice(0, CHILDREN_SHOWN);
  const byChild = shown.map(({ child, name }) => `${tomlKey(child)} = "${name}"`);
  const line = `exclude = ${stream.mix ? `{ ${byChild.join(", ")} }` : `"${shown[0].name}"`}`;
  const [table, { epoch, offset, order }] = [`streams.${tomlKey(stream.name)}`, changeStart(stream)];
  const button = ({ child, name }) =>
    h("button", { "data-key": child, onclick: () => download(stream, list, child, name) }, child ? `Download for ${child}` : "Download for exclude");
  const recipe = (title, lines, note) => h("div.recipe", h("h3", title), h("pre", lines.filter(Boolean).join("\n")), h("p.note", note));
  const isStopped = Boolean(stream.trouble?.position);
  const mixes = status.streams.filter((each) => isChildOf(each, stream)).map(({ name }) => name);
  const asChild = `A mix's child cannot have changes. For a run on ${mixes.join(" or ")}, use the lines in that mix's list of bad samples.`;
  const underWay = isStopped ? "To resume the stopped run" : "For a run under way";
  const recipes = [
    recipe("For a new run", [`[${table}]`, line], NEW_RUN_NOTE),
    mixes.length > 0 && h("div.recipe", h("h3", underWay), h("p.note.wrap", asChild)),
    !mixes.length && (epoch > 0 || offset > 0) &&
      recipe(
        underWay,
        [`[[${table}.changes]]`, `epoch = ${epoch}`, offset && `offset = ${offset}`, line],
        `Then ${isStopped ? "restart the service" : "run batchwell reload"}. Saved states still load.${order}`,
      ),
  ];
  return h(
    "div.excluding",
    h(
      "div.bad-tools",
      shown.map(button),
      h("span.note", "It has all that were found so far. Save it beside the config."),
      files.length > shown.length && h("span.note", `Only the ${shown.length} children with the most are offered here.`),
    ),
    stream.left_out > 0 && h("p.note", "Those that measuring has left out are never served, so they need no exclude."),
    stream.bad_samples > 0 && h("div.recipes", recipes),
  );
}
