// A run's preview pictures. Some are on the page, and a click opens all of them at full size.

import { getBlobUrl } from "./api.js";
import { h } from "./dom.js";
import { showPictures } from "./enlarge.js";
import { count } from "./format.js";

const SHOWN = 6;

const download = (path, { file }) => getBlobUrl(`${path}/pictures/${file}`);

const placeOf = ({ epoch, step }) => (epoch == null ? `step ${count(step)}` : `epoch ${count(epoch)}`);

/** Returns the pictures to show: the first, the latest, and some in between. Those in `had` are reused or released. */
export async function fetchPictures(path, all, had) {
  const chosen = new Set(Array.from({ length: SHOWN }, (_, at) => Math.round((at * (all.length - 1)) / (SHOWN - 1))));
  const kept = new Map();
  for (const picture of all.filter((_, at) => chosen.has(at))) {
    const key = `${picture.file} ${picture.bytes}`; // a resumed run sends an epoch's picture again
    const load = () => download(path, picture).catch((error) => (error.status === 404 ? "" : Promise.reject(error)));
    kept.set(key, had.get(key) ?? { ...picture, url: await load() });
  }
  had.forEach(({ url }, key) => kept.has(key) || URL.revokeObjectURL(url));
  return kept;
}

export function picturesCard(path, all, shown, hasRestarted) {
  const open = (file) =>
    showPictures(
      all.map((picture) => ({ title: `Input and output, ${placeOf(picture)}`, load: () => download(path, picture) })),
      Math.max(0, all.findIndex((picture) => picture.file === file)),
    );
  const figure = (picture) =>
    h(
      "figure",
      { "data-key": picture.file },
      h("button.picture", { onclick: () => open(picture.file), title: "Enlarge" }, h("img", { src: picture.url, alt: `Inputs beside outputs at ${placeOf(picture)}` })),
      h("figcaption.note", placeOf(picture)),
    );
  const some = shown.size < all.length && [
    h("span.note.push", `${shown.size} of ${count(all.length)} pictures`),
    h("button.plain", { onclick: () => open(all[0].file) }, "See all"),
  ];
  const replaced = hasRestarted && h("p.note", "Where attempts overlap, only the latest picture of an epoch or a step is kept.");
  const figures = h("div.pictures", [...shown.values()].map(figure));
  return shown.size > 0 && h("section.card.whole", h("header", h("h3", "Input and output"), some), figures, replaced);
}
