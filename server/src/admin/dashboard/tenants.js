// The table of tenants, which sorts, filters and pages.

import { byId, bytes, count, element, orDash, percent } from "./format.js";

/** @typedef {{name: string, quota: number, usage: Record<string, number>}} Tenant */
/** @typedef {Tenant & {rise: (name: string) => number, seconds: number}} Row */

const PAGE_ROWS = 25;
/** Rates and ratios are of this last stretch. */
const WINDOW_MS = 5000;

/** @type {{title: string, of: (row: Row) => number | string, show?: (row: Row) => (string | Node)[], as?: import("./format.js").Show}[]} */
const COLUMNS = [
  { title: "Name", of: (row) => row.name, show: (row) => [row.name] },
  { title: "Quota used", of: ({ usage, quota }) => usage.bytes / quota, show: ({ usage, quota }) => [
    Object.assign(element("progress"), { value: usage.bytes / quota }),
    `${bytes(usage.bytes)} of ${bytes(quota)}`,
  ] },
  { title: "Items", of: (row) => row.usage.items },
  { title: "Requests/s", of: (row) => row.rise("requests") / row.seconds },
  { title: "Hit ratio", of: (row) => row.rise("hits") / row.rise("gets"), as: percent },
  { title: "Evictions/s", of: (row) => row.rise("evictions") / row.seconds },
  { title: "Connections", of: (row) => row.usage.connections },
];

/** @type {{at: number, usage: Map<string, Record<string, number>>}[]} */
let looks = [];
/** @type {Row[]} */
let rows = [];
let [sorted, isDescending, page] = [COLUMNS[3], true, 0];

/** @type {(a: Row, b: Row) => number} */
function compare(a, b) {
  const [first, second] = [a, b].map(sorted.of).map((value) => (Number.isNaN(value) ? -1 : value));
  const order = Number(first > second) - Number(first < second);
  return (isDescending ? -order : order) || b.usage.requests - a.usage.requests || a.name.localeCompare(b.name);
}

/** @type {() => void} */
function draw() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const matching = rows.filter(({ name }) => name.toLowerCase().includes(wanted)).sort(compare);
  const pages = Math.max(Math.ceil(matching.length / PAGE_ROWS), 1);
  page = Math.min(Math.max(page, 0), pages - 1);
  byId("page").textContent = `Page ${page + 1} of ${pages}`;
  const cellOf = (row, { title, of, show, as = count }) => {
    const cell = element("td", ...(show?.(row) ?? [orDash(as, of(row))]));
    cell.dataset.title = title;
    return cell;
  };
  const shown = matching.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);
  byId("table").tBodies[0].replaceChildren(
    ...shown.map((row) => element("tr", ...COLUMNS.map((column) => cellOf(row, column)))),
  );
  const direction = isDescending ? "descending" : "ascending";
  COLUMNS.forEach((column, place) => (headers[place].ariaSort = column === sorted ? direction : null));
}

/** @type {(element: HTMLElement, event: string, change: () => void) => void} */
const redrawOn = (target, event, change) => target.addEventListener(event, () => (change(), draw()));

const headers = COLUMNS.map((column) => {
  const button = element("button", column.title);
  redrawOn(button, "click", () => {
    isDescending = column === sorted ? !isDescending : column !== COLUMNS[0];
    [sorted, page] = [column, 0];
  });
  return byId("table").tHead.rows[0].appendChild(element("th", button));
});
redrawOn(byId("filter"), "input", () => (page = 0));
redrawOn(byId("previous"), "click", () => (page -= 1));
redrawOn(byId("next"), "click", () => (page += 1));

/**
 * Takes the answer to `/v1/tenants`, and the server's uptime at about that time.
 * @type {(list: {tenants: Tenant[], quotas_bytes: number, quotas_bytes_max: number}, uptimeSeconds: number) => void}
 */
export function showTenants({ tenants, quotas_bytes: given, quotas_bytes_max: most }, uptimeSeconds) {
  const at = performance.now();
  // After a restart the counts begin again.
  looks = looks.filter((look) => at - look.at < Math.min(WINDOW_MS, uptimeSeconds * 1000));
  looks.push({ at, usage: new Map(tenants.map(({ name, usage }) => [name, usage])) });
  const [oldest] = looks;
  rows = tenants.map((tenant) => {
    // The counts are lower if the name now belongs to a new tenant.
    const rise = (name) => Math.max(tenant.usage[name] - (oldest.usage.get(tenant.name)?.[name] ?? 0), 0);
    return { ...tenant, rise, seconds: (at - oldest.at) / 1000 };
  });
  byId("quotas").textContent = `${tenants.length} with ${bytes(given)} of ${bytes(most)} in quotas`;
  draw();
}
