// Asks the server for its history, its state and its tenants once a second, and shows them.

import { byId, bytes, clock, count, duration, element, micros, percent, perSecond } from "./format.js";
import { mount } from "./plot.js";
import { showTenants } from "./tenants.js";

/** @typedef {{tenant: string | null, key?: string, requests: number}} Busy */
/**
 * A period of `/history`, with its counts and levels by name.
 * @typedef {{time: number, measured_ms: number, starts: number, figures: Record<string, number>,
 *   latency_us: number[], hit_ratios: number[] | null, tenants: Busy[] | null, keys: Busy[] | null}} Period
 */
/** @typedef {{periods: Period[], step: number, from: number, to: number, chosen?: Period}} View */
/** @typedef {(period: Period) => number} Figure */

const PERIOD_MS = 1000;
const STALE_MS = 3000;
const BUSIEST = 5;

/** @type {(name: string) => Figure} */
const level = (name) => (period) => period.figures[name];
/** @type {(name: string) => Figure} */
const rate = (name) => (period) => (1000 * period.figures[name]) / period.measured_ms;
/**
 * A core may have counted the part and not yet the whole.
 * @type {(part: string, whole: string) => Figure}
 */
const share = (part, whole) => ({ figures }) => (figures[whole] ? Math.min(figures[part] / figures[whole], 1) : NaN);
/** @type {(list: "latency_us" | "hit_ratios", place: number) => Figure} */
const entry = (list, place) => (period) => period[list]?.[place] ?? NaN;

/** @type {import("./plot.js").Plot[]} */
const PLOTS = [
  { title: "Throughput", show: perSecond(count), series: {
    requests: rate("requests"), gets: rate("gets"), sets: rate("cmd_set"),
  } },
  { title: "Latency of gets", show: micros, series: { median: entry("latency_us", 0), p99: entry("latency_us", 1) } },
  { title: "Hit ratio", show: percent, top: 1, series: {
    hits: share("hits", "gets"), "from RAM": share("hot_cache_hits", "gets"),
  } },
  { title: "Misses", show: perSecond(count), series: {
    "never stored": rate("get_never_stored"), expired: rate("get_expired"), evicted: rate("get_evicted"),
    deleted: rate("get_deleted"), flushed: rate("get_flushed"), unknown: rate("get_unknown"),
  } },
  { title: "Estimated hit ratio", show: percent, top: 1, series: {
    "with half the flash": entry("hit_ratios", 0), twice: entry("hit_ratios", 1), "four times": entry("hit_ratios", 2),
  } },
  { title: "Age of evicted items", show: duration, series: {
    "mean, since their last write": ({ figures }) => figures.evicted_age_seconds / figures.aged_evictions,
  } },
  { title: "Fill", show: percent, top: 1, series: {
    flash: share("bytes", "log_bytes"), index: share("curr_items", "index_capacity"),
  } },
  { title: "Wear", show: perSecond(bytes), series: {
    written: rate("extstore_bytes_written"), stored: rate("stored_bytes"),
  } },
  { title: "Memory", show: bytes, series: {
    total: level("resident_bytes"), "limit (-m)": level("memory_limit_bytes"),
    "hot cache": level("hot_cache_bytes"), index: level("index_bytes"),
  } },
];

// The token lives only in this page's memory.
let token = "";
/** The last answer, and when it came. */
let history = { now: 0, step: 1, periods: [], at: -Infinity };
/** The time under the cursor. */
let cursor = null;
let status = { text: "Connecting…", isTrouble: false };

/** @type {() => View} */
function view() {
  // The axis moves on while the server does not answer.
  const to = history.now + Math.floor((performance.now() - history.at) / 1000);
  const { step } = history;
  const from = to - Number(byId("range").value);
  const periods = history.periods.filter(({ time }) => time + step > from);
  const distance = ({ time }) => Math.abs(time + step / 2 - cursor);
  const near = cursor === null ? [] : periods.filter((period) => distance(period) <= 1.5 * step);
  return { periods, step, from, to, chosen: near.sort((a, b) => distance(a) - distance(b))[0] };
}

/** @type {(list: "tenants" | "keys", periods: Period[]) => void} */
function showBusiest(list, periods) {
  const sums = new Map();
  for (const { tenant, key, requests } of periods.flatMap((period) => period[list] ?? [])) {
    const name = [tenant, key].filter(Boolean).join(": ");
    sums.set(name, (sums.get(name) ?? 0) + requests);
  }
  const busiest = [...sums].sort((a, b) => b[1] - a[1]).slice(0, BUSIEST);
  const items = busiest.map(([name, sum]) => element("li", element("span", name), " ", element("b", count(sum))));
  // Text that stays the same can be selected and copied.
  if (byId(`busiest-${list}`).textContent !== items.map((item) => item.textContent).join("")) {
    byId(`busiest-${list}`).replaceChildren(...items);
  }
}

/** @type {() => void} */
function draw() {
  const isStale = performance.now() - history.at > STALE_MS;
  const since = history.now ? ` These figures are from ${clock(history.now)}.` : "";
  byId("status").textContent = isStale ? `The server does not answer.${since}` : status.text;
  byId("status").classList.toggle("trouble", isStale || status.isTrouble);
  document.body.classList.toggle("stale", isStale);
  if (!history.now) return;
  const shown = view();
  const { chosen, periods, step } = shown;
  plots.forEach((plot) => plot(shown));
  byId("moment").textContent = chosen
    ? `Requests in the ${duration(step)} from ${clock(chosen.time)}${chosen.starts ? ", when the server started" : ""}`
    : "Requests in the whole range. Point at a plot for one moment. A dashed line marks a start.";
  ["tenants", "keys"].forEach((list) => showBusiest(list, chosen ? [chosen] : periods));
}

const plots = PLOTS.map((plot) =>
  mount(plot, (place) => {
    const { from, to } = view();
    cursor = place === null ? null : from + place * (to - from);
    draw();
  }),
);

byId("plots").addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1, Escape: Infinity }[event.key];
  if (!move) return;
  const { periods, chosen, step } = view();
  const next = periods[Math.max((chosen ? periods.indexOf(chosen) : periods.length) + move, 0)];
  cursor = next ? next.time + step / 2 : null;
  draw();
});

/** @type {(path: string, isPrivate?: boolean) => Promise<Response>} */
async function get(path, isPrivate = false) {
  const headers = isPrivate && token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(5000) });
  if (response.status !== 401 || !headers.Authorization) return response;
  token = "";
  byId("refusal").textContent = "That is not one of the server's tokens.";
  return get(path);
}

/** @type {() => Promise<Map<string, number>>} */
async function readState() {
  const lines = (await (await get("metrics")).text()).matchAll(/^windrow_(\S+) (\S+)$/gm);
  const now = new Map([...lines].map(([, name, value]) => [name, Number(value)]));
  const lost = now.get('devices{state="failed"}') + now.get('devices{state="missing"}');
  const facts = [
    now.get("ready") ? "Serving" : "Recovering",
    `${count(now.get("items"))} items on ${bytes(now.get('flash_bytes{part="device"}'))}`,
    `${now.get("connections")} connections`,
    `write amplification ${now.get("write_amplification").toFixed(2)}`,
    `${now.get("checksum_errors_total")} checksum errors`,
    ...(lost ? [`${lost} devices failed or missing`] : []),
  ];
  status = { text: facts.join(" · "), isTrouble: lost > 0 || now.get("checksum_errors_total") > 0 };
  return now;
}

/** @type {() => Promise<void>} */
async function refresh() {
  const state = await readState();
  const { now, step, counts, levels, periods } = await (await get(`history?seconds=${byId("range").value}`, true)).json();
  const named = (names, values) => names.map((name, place) => [name, values[place]]);
  for (const period of periods) {
    period.figures = Object.fromEntries([...named(counts, period.counts), ...named(levels, period.levels)]);
    const { figures } = period;
    const explained = counts.filter((name) => name.startsWith("get_")).reduce((sum, name) => sum + figures[name], 0);
    figures.get_unknown = Math.max(figures.gets - figures.hits - explained, 0);
  }
  history = { now, step, periods, at: performance.now() };
  const list = token && state.has("tenants") ? await get("v1/tenants", true) : null;
  byId("tenants").hidden = !list?.ok;
  byId("login").hidden = Boolean(token);
  byId("busiest").hidden = !token;
  if (list?.ok) showTenants(await list.json(), state.get("uptime_seconds"));
}

/** Ends the pause between two refreshes. */
let wake = () => {};
byId("range").addEventListener("change", () => wake());
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can hold no other characters, and no token has any.
  token = byId("token").value.trim().replace(/[^!-~]/g, "?");
  byId("token").value = byId("refusal").textContent = "";
  wake();
});

// A request to a server that hangs takes longer to fail than the figures take to go stale.
setInterval(() => performance.now() - history.at > STALE_MS && draw(), PERIOD_MS);
for (;;) {
  await refresh().catch(() => {});
  draw();
  await new Promise((resolve) => setTimeout((wake = resolve), PERIOD_MS));
}
