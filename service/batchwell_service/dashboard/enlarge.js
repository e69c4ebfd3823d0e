// Pictures at full size, in a dialog that lies outside #page and so outlives each redraw.

import { h, patch } from "./dom.js";
import { count } from "./format.js";

const ZOOMS = [1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16, 32];
const KEPT_AROUND = 32; // loaded pictures on each side of the shown one

/**
 * Show `pictures[at]`, and let the user step through the others.
 * A picture is `{title, url}`, or `{title, load}` with an async function that gives the URL. Blob URLs from `load` are
 * revoked here.
 */
export function showPictures(pictures, at = 0) {
  const opener = document.activeElement;
  const dialog = document.body.appendChild(h("dialog.enlarged"));
  const loaded = new Map(); // by position: {url, width, height}, {error}, or {} while it loads
  let shown = null; // stays while the next one loads, so that stepping does not flicker
  let zoom = 1;

  async function load(position) {
    const { url, load } = pictures[position];
    const picture = {};
    loaded.set(position, picture);
    try {
      const image = Object.assign(new Image(), { src: url ?? (picture.own = await load()) });
      await image.decode();
      Object.assign(picture, { url: image.src, width: image.naturalWidth, height: image.naturalHeight });
    } catch (error) {
      picture.error = error.status ? error.message : "The picture could not be loaded.";
    }
    if (loaded.get(position) === picture) draw();
    else URL.revokeObjectURL(picture.own);
  }

  function forget(isUnwanted) {
    for (const [position, picture] of loaded) {
      if (isUnwanted(position, picture)) URL.revokeObjectURL(picture.own), loaded.delete(position);
    }
  }

  function go(position) {
    at = Math.max(0, Math.min(pictures.length - 1, position));
    forget((other, picture) => picture.error || (Math.abs(other - at) > KEPT_AROUND && picture !== shown));
    draw();
  }

  function zoomBy(steps) {
    zoom = ZOOMS[ZOOMS.indexOf(zoom) + steps] ?? zoom;
    draw();
  }

  function onkeydown(event) {
    const actions = {
      ArrowLeft: () => go(at - 1),
      ArrowRight: () => go(at + 1),
      Home: () => go(0),
      End: () => go(Infinity),
      "+": () => zoomBy(1),
      "-": () => zoomBy(-1),
    };
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }

  function onclose() {
    forget(() => true);
    dialog.remove();
    opener?.focus({ preventScroll: true });
  }

  // A button at its end is not `disabled`, since it would lose the focus, and the dialog its keys.
  const button = (text, label, onclick, isAtEnd) => h("button", { "aria-label": label, "aria-disabled": isAtEnd, onclick }, text);

  function draw() {
    const isBusy = [...loaded.values()].some(({ url, error }) => !url && !error);
    if (!loaded.has(at) && !isBusy) load(at); // one at a time, so that a key held down does not flood the service
    const picture = loaded.get(at) ?? {};
    const isLoading = !picture.url && !picture.error;
    if (!isLoading) shown = picture;
    const steps = pictures.length > 1 && [
      button("←", "Previous picture", () => go(at - 1), at === 0),
      h("span.position", `${count(at + 1)} of ${count(pictures.length)}`),
      button("→", "Next picture", () => go(at + 1), at === pictures.length - 1),
    ];
    const zooms = [
      button("−", "Zoom out", () => zoomBy(-1), zoom === ZOOMS[0]),
      h("span.zoom", `${zoom * 100}%`),
      button("+", "Zoom in", () => zoomBy(1), zoom === ZOOMS.at(-1)),
    ];
    const style = shown?.url && { width: `${shown.width * zoom}px`, imageRendering: zoom > 1 ? "pixelated" : "auto" };
    const onclick = (event) => event.target === dialog && dialog.close(); // the backdrop
    patch(
      dialog,
      h(
        "dialog.enlarged",
        { onkeydown, onclose, onclick, "aria-label": pictures[at].title },
        h(
          "header",
          h("b.wrap", pictures[at].title),
          h("span.note", isLoading ? "Loading…" : picture.url && `${picture.width} × ${picture.height} px`),
          h("span.controls.push", steps),
          h("span.controls", zooms, button("✕", "Close", () => dialog.close())),
        ),
        h(
          `div.stage.${isLoading ? "stale" : ""}`,
          { tabindex: 0, autofocus: true },
          shown?.error && h("p.error.wrap", { role: "alert" }, shown.error),
          style && h("img", { src: shown.url, alt: pictures[at].title, style }),
        ),
      ),
    );
  }

  go(at);
  dialog.showModal();
}
