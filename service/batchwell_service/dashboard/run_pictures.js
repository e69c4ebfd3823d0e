// A run's preview pictures. Some are on the page, and a click opens all of them at full size.

import { getBlobUrl } from "./api.js";
import { h } from "./dom.js";
import { showPictures } from "./enlarge.js";
import { count } from "./format.js";

const SHOWN = 6;

const download = (path, { file }) => getBlobUrl(`${path}/pictures/${file}`);

const placeOf = ({ epoch, step }) => (epoch == null ? `step ${count(step)}` : `epoch ${count(epoch)}`);

const keyOf = ({ file, bytes, time }) => `${file} ${bytes} ${time}`; // a later picture of an epoch takes the same name

/** The first, the last, and some in between. */
function chosen(all) {
  const places = new Set(Array.from({ length: SHOWN }, (_, at) => Math.round((at * (all.length - 1)) / (SHOWN - 1))));
  return all.filter((_, at) => places.has(at));
}

/** Returns the URLs of the pictures to show, by key. Those in `had` are reused or released. */
export async function fetchPictures(path, about, had) {
  const kept = new Map();
  for (const picture of [about.pictures, about.earlier_pictures].flatMap(chosen)) {
    const load = () => download(path, picture).catch((error) => (error.status === 404 ? "" : Promise.reject(error)));
    kept.set(keyOf(picture), had.get(keyOf(picture)) ?? (await load()));
  }
  had.forEach((url, key) => kept.has(key) || URL.revokeObjectURL(url));
  return kept;
}

function card(path, title, all, urls, captionOf) {
  const open = (picture) =>
    showPictures(all.map((each) => ({ title: `${title}, ${captionOf(each)}`, load: () => download(path, each) })), all.indexOf(picture));
  const figure = (picture) =>
    h(
      "figure",
      { "data-key": picture.file },
      h("button.picture", { onclick: () => open(picture), title: "Enlarge" }, h("img", { src: urls.get(keyOf(picture)), alt: `Inputs beside outputs at ${placeOf(picture)}` })),
      h("figcaption.note", captionOf(picture)),
    );
  const shown = all.filter((picture) => urls.has(keyOf(picture)));
  const some = shown.length < all.length && [
    h("span.note.push", `${shown.length} of ${count(all.length)} pictures`),
    h("button.plain", { onclick: () => open(all[0]) }, "See all"),
  ];
  return shown.length > 0 && h("section.card.whole", { "data-key": title }, h("header", h("h3", title), some), h("div.pictures", shown.map(figure)));
}

/** The pictures that a restart has set aside are told apart by their time, since each chart counts its own attempts. */
export const pictureCards = ({ path, about, pictures: urls }) => [
  card(path, "Input and output", about.pictures, urls, placeOf),
  card(path, "Earlier attempts", about.earlier_pictures, urls, (picture) => `${placeOf(picture)}, ${new Date(picture.time * 1000).toLocaleString()}`),
];
