// One plot of the history: lines, dots for periods that stand alone, starts, and a cursor.

import { byId, clock, element, orDash } from "./format.js";

/** @typedef {import("./dashboard.js").Period} Period */
/** @typedef {import("./dashboard.js").View} View */
/** @typedef {Record<string, (period: Period) => number>} Series  Each is not finite where it has no value. */
/** @typedef {{title: string, show: import("./format.js").Show, top?: number, series: Series}} Plot */

const [WIDTH, HEIGHT] = [600, 200];
/** Without a cursor, the legend has the last value among this many periods. */
const RECENT_PERIODS = 5;

/**
 * Adds a plot to the page, and returns what draws it. `point` is told where the pointer is, from 0 to 1.
 * @type {(plot: Plot, point: (share: number | null) => void) => (view: View) => void}
 */
export function mount({ title, show, top, series }, point) {
  const figure = byId("plots").appendChild(byId("plot").content.firstElementChild.cloneNode(true));
  const svg = figure.querySelector("svg");
  figure.querySelector("h2").textContent = title;
  for (const name of ["pointermove", "pointerdown"]) {
    svg.addEventListener(name, (event) => {
      const { left, width } = svg.getBoundingClientRect();
      point((event.clientX - left) / width);
    });
  }
  svg.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && point(null));
  const lines = Object.entries(series).map(([name, of], place) => {
    const value = element("b");
    figure.querySelector("ul").appendChild(element("li", value, ` ${name}`)).classList.add(`series-${place}`);
    const [line, dots] = ["line", "dots"].map((kind) => {
      const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
      path.classList.add(kind, `series-${place}`);
      return path;
    });
    return { of, value, line, dots };
  });

  return ({ periods, step, from, to, chosen }) => {
    const xOf = (time) => WIDTH * Math.min(Math.max((time + step / 2 - from) / (to - from), 0), 1);
    const rules = (marked) => marked.map(({ time }) => `M${xOf(time)},0V${HEIGHT}`).join("");
    const all = lines.map(({ of }) => periods.map(of));
    const highest = top ?? (1.1 * Math.max(0, ...all.flat().filter(Number.isFinite)) || 1);
    figure.querySelector(".top").textContent = show(highest);
    figure.querySelectorAll(".axis span").forEach((end, place) => (end.textContent = clock([from, to][place])));
    figure.querySelector(".starts").setAttribute("d", rules(periods.filter(({ starts }) => starts)));
    figure.querySelector(".cursor").setAttribute("d", rules(chosen ? [chosen] : []));

    lines.forEach(({ of, value, line, dots }, place) => {
      const values = all[place];
      value.textContent = orDash(show, chosen ? of(chosen) : values.slice(-RECENT_PERIODS).findLast(Number.isFinite));
      // A busy server may be late with one second.
      const isJoined = (at) =>
        [values[at - 1], values[at]].every(Number.isFinite) &&
        !periods[at].starts &&
        periods[at].time - periods[at - 1].time <= step + 1;
      let [strokes, spots] = ["", ""];
      values.forEach((figure, at) => {
        if (!Number.isFinite(figure)) return;
        const spot = `${xOf(periods[at].time)},${HEIGHT * (1 - Math.min(figure / highest, 1))}`;
        if (isJoined(at)) strokes += `L${spot}`;
        else if (isJoined(at + 1)) strokes += `M${spot}`;
        else spots += `M${spot}h0`;
      });
      line.setAttribute("d", strokes);
      dots.setAttribute("d", spots);
    });
  };
}
