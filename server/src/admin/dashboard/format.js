// How figures are written. All text goes into the page as text, never as markup.

/** @typedef {(value: number) => string} Show */

/** @type {(id: string) => HTMLElement} */
export const byId = (id) => document.getElementById(id);

/** @type {(tag: string, ...contents: (string | Node)[]) => HTMLElement} */
export function element(tag, ...contents) {
  const made = document.createElement(tag);
  made.append(...contents);
  return made;
}

/** @type {(base: number, units: string[]) => Show} */
const scaled = (base, units) => (value) => {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)), 0), units.length - 1);
  const rest = value / base ** power;
  return `${rest >= 100 ? Math.round(rest) : Number(rest.toPrecision(3))}${units[power]}`;
};
export const count = scaled(1000, ["", "K", "M", "G"]);
export const bytes = scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const micros = scaled(1000, [" µs", " ms", " s"]);
export const duration = scaled(60, [" s", " min", " h"]);
/** @type {Show} */
export const percent = (share) => `${Number((share * 100).toFixed(1))}%`;
/** @type {(show: Show) => Show} */
export const perSecond = (show) => (value) => `${show(value)}/s`;
/** @type {(show: Show, value: number) => string} */
export const orDash = (show, value) => (Number.isFinite(value) ? show(value) : "–");
/** @type {Show} */
export const clock = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleTimeString();
