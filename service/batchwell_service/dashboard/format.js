// Numbers as people read them.

export const count = (n) => Math.round(n).toLocaleString("en-US");

export const percent = (share) => `${Math.round(share * 100)}%`;

export const plural = (n, noun, nouns = `${noun}s`) => `${count(n)} ${n === 1 ? noun : nouns}`;

export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Takes the separators out of "1,234" or "1 234". Other text stays, since "1,23" could mean several things. */
export function plainNumber(text) {
  const trimmed = text.trim();
  return /^\d{1,3}([,_'’\s]\d{3})+$/.test(trimmed) ? trimmed.replace(/\D/g, "") : trimmed;
}

export const sum = (items, of) => items.reduce((total, item) => total + of(item), 0);

export const positionOf = ({ epoch, offset }) => `epoch ${count(epoch)}${offset ? `, offset ${count(offset)}` : ""}`;

export function number(n) {
  const size = Math.abs(n);
  if (size >= 1e12 || (size && size < 1e-3)) return n.toExponential(1);
  return size >= 1e4 ? n.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }) : size >= 100 ? count(n) : String(+n.toPrecision(3));
}

export function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(n || 1) / 10));
  return `${number(n / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${seconds < 1e-5 ? 0 : +(seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3)} ms`;
  if (seconds < 90) return `${+seconds.toPrecision(2)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}
