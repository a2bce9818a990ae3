// Plots /metrics, and with the token lists /v1/tenants. All text goes in as text, never as markup.

/** @typedef {Map<string, number>} Scrape  Each series' value, by its name and labels. */
/** @typedef {{now: Scrape, rise: (prefix: string) => number, seconds: number, before: Scrape}} Step */
/** @typedef {{name: string, of: (step: Step) => number}} Series */
/** @typedef {{title: string, show: (value: number) => string, top?: number, series: Series[]}} Plot */

const PERIOD_MS = 1000;
const POINTS = 60;
const ROWS_MAX = 100;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id);

/** @type {(base: number, units: string[]) => (value: number) => string} */
const scaled = (base, units) => (value) => {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)), 0), units.length - 1);
  const rest = value / base ** power;
  return `${rest >= 100 ? Math.round(rest) : Number(rest.toPrecision(3))}${units[power]}`;
};
const count = scaled(1000, ["", "K", "M", "G"]);
const bytes = scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const micros = scaled(1000, [" µs", " ms", " s"]);
/** @type {(share: number) => string} */
const percent = (share) => `${Number((share * 100).toFixed(1))}%`;
/** @type {(show: (value: number) => string, value: number) => string} */
const orDash = (show, value) => (Number.isFinite(value) ? show(value) : "–");

/** @type {(prefix: string) => (step: Step) => number} */
const rate = (prefix) => (step) => step.rise(prefix) / step.seconds;
/** @type {(part: string, whole: string) => (step: Step) => number} */
const share = (part, whole) => (step) => step.rise(part) / step.rise(whole);
/** @type {(part: string, whole: string) => (step: Step) => number} */
const level = (part, whole) => (step) => step.now.get(part) / (whole ? step.now.get(whole) : 1);

/**
 * A quantile of the gets in the last step, in microseconds, interpolated within its bucket.
 * @type {(quantile: number) => (step: Step) => number}
 */
const latency = (quantile) => (step) => {
  const wanted = quantile * step.rise('request_seconds_count{command="get"}');
  let [start, below] = [0, 0];
  for (const [name, value] of step.now) {
    if (!name.startsWith("request_seconds_bucket") || !name.includes('"get"')) continue;
    const end = Number(name.match(/le="([^"]+)"/)[1]) || start;
    const within = value - step.before.get(name);
    if (within >= wanted) return 1e6 * (start + ((end - start) * (wanted - below)) / (within - below));
    [start, below] = [end, within];
  }
  return NaN;
};

/** @type {Plot[]} */
const PLOTS = [
  { title: "Throughput", show: (value) => `${count(value)}/s`, series: [
    { name: "gets", of: rate('commands_total{command="get"}') },
    { name: "sets", of: rate('commands_total{command="set"}') },
  ] },
  { title: "Latency of gets", show: micros, series: [
    { name: "median", of: latency(0.5) },
    { name: "p99", of: latency(0.99) },
  ] },
  { title: "Hit ratio", show: percent, top: 1, series: [
    { name: "hits", of: share('gets_total{result="hit"}', "gets_total") },
    { name: "from RAM", of: share("hot_cache_hits_total", "gets_total") },
  ] },
  { title: "Fill", show: percent, top: 1, series: [
    { name: "flash", of: level('flash_bytes{part="live"}', 'flash_bytes{part="log"}') },
    { name: "index", of: level("items", "index_capacity_items") },
  ] },
  { title: "Wear", show: (value) => `${bytes(value)}/s`, series: [
    { name: "written", of: rate('device_bytes_total{operation="write"}') },
    { name: "stored", of: rate("stored_bytes_total") },
  ] },
  { title: "Memory", show: bytes, series: [
    { name: "hot cache", of: level('memory_bytes{use="hot_cache"}', "") },
    { name: "index", of: level('memory_bytes{use="index"}', "") },
  ] },
];

/**
 * Adds a plot to the page, and returns what takes it a step on.
 * @type {(plot: Plot) => (step: Step) => void}
 */
function mount({ title, show, top, series }) {
  const figure = byId("plots").appendChild(byId("plot").content.firstElementChild.cloneNode(true));
  const svg = figure.querySelector("svg");
  figure.querySelector("h2").textContent = title;
  figure.querySelector(".axis span").textContent = `${(POINTS * PERIOD_MS) / 1000} s ago`;
  const lines = series.map(({ name, of }, place) => {
    const item = figure.querySelector("ul").appendChild(document.createElement("li"));
    const value = document.createElement("b");
    const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    item.append(value, ` ${name}`);
    [item, path].forEach((element) => element.classList.add(`series-${place}`));
    return { of, value, path, points: Array(POINTS + 1).fill(NaN) };
  });
  return (step) => {
    for (const line of lines) line.points = [...line.points.slice(1), line.of(step)];
    const highest = top ?? (1.1 * Math.max(0, ...lines.flatMap((line) => line.points.filter(Number.isFinite))) || 1);
    figure.querySelector(".top").textContent = show(highest);
    for (const { value, path, points } of lines) {
      value.textContent = orDash(show, points.at(-1));
      const moves = points.map((point, at) => {
        if (!Number.isFinite(point)) return "";
        const verb = Number.isFinite(points[at - 1]) ? "L" : "M";
        return `${verb}${(600 * at) / POINTS},${200 * (1 - Math.min(point / highest, 1))}`;
      });
      path.setAttribute("d", moves.join(""));
    }
  };
}

/** @type {(path: string, headers?: object) => Promise<Response>} */
const get = (path, headers) => fetch(path, { headers, signal: AbortSignal.timeout(5000) });

/** @type {() => Promise<Scrape>} */
async function scrape() {
  const lines = (await (await get("metrics")).text()).matchAll(/^windrow_(\S+) (\S+)$/gm);
  return new Map([...lines].map(([, name, value]) => [name, Number(value)]));
}

/** @type {(now: Scrape, before: Scrape) => Step} */
function stepOf(now, before) {
  const rise = (prefix) =>
    [...now].reduce((sum, [name, value]) => sum + (name.startsWith(prefix) ? value - before.get(name) : 0), 0);
  return { now, before, rise, seconds: rise("uptime_seconds") };
}

/** @type {(id: string, text: string, isTrouble?: boolean) => void} */
function say(id, text, isTrouble = false) {
  byId(id).textContent = text;
  byId(id).classList.toggle("trouble", isTrouble);
}

/** @type {(now: Scrape) => void} */
function showStatus(now) {
  const lost = now.get('devices{state="failed"}') + now.get('devices{state="missing"}');
  const facts = [
    now.get("ready") ? "Serving" : "Recovering",
    `${count(now.get("items"))} items on ${bytes(now.get('flash_bytes{part="device"}'))}`,
    `${now.get("connections")} connections`,
    `write amplification ${now.get("write_amplification").toFixed(2)}`,
    `${now.get("checksum_errors_total")} checksum errors`,
    ...(lost ? [`${lost} devices failed or missing`] : []),
  ];
  say("status", facts.join(" · "), lost > 0 || now.get("checksum_errors_total") > 0);
}

// The token lives only in this page's memory.
let token = "";
/** Each tenant's count of requests at the last look, and when that was. */
let seen = { requests: new Map(), at: 0 };

/** @type {() => Promise<void>} */
async function showTenants() {
  const response = token ? await get("v1/tenants", { Authorization: `Bearer ${token}` }) : null;
  byId("login").hidden = Boolean(response?.ok);
  byId("table").hidden = byId("filter").hidden = !response?.ok;
  if (response?.status === 401) token = "";
  if (!response?.ok) {
    if (response) say("tenant-note", token ? (await response.json()).error : "That is not the admin token.", true);
    return;
  }
  const { tenants, quotas_bytes: sold, quotas_bytes_max: most } = await response.json();
  const requests = new Map(tenants.map(({ name, usage }) => [name, usage.gets + usage.sets]));
  const seconds = (performance.now() - seen.at) / 1000;
  const matching = tenants.filter(({ name }) => name.includes(byId("filter").value.trim()));
  const rows = matching.slice(0, ROWS_MAX).map(({ name, quota, usage }) => {
    const row = document.createElement("tr");
    const cells = [
      name,
      `${bytes(usage.bytes)} of ${bytes(quota)}`,
      count(usage.items),
      orDash(count, Math.max(requests.get(name) - seen.requests.get(name), 0) / seconds),
      orDash(percent, usage.hits / usage.gets),
      count(usage.evictions),
      usage.connections,
    ];
    cells.forEach((text) => (row.insertCell().textContent = text));
    row.cells[1].prepend(Object.assign(document.createElement("progress"), { value: usage.bytes / quota }));
    return row;
  });
  byId("table").tBodies[0].replaceChildren(...rows);
  seen = { requests, at: performance.now() };
  const shown = rows.length < tenants.length ? `${rows.length} of ${tenants.length} shown · ` : "";
  say("tenant-note", `${shown}${bytes(sold)} of ${bytes(most)} given out in quotas`);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can hold no other characters, and no token has any.
  token = byId("token").value.trim().replace(/[^!-~]/g, "?");
  byId("token").value = "";
});

const advances = PLOTS.map(mount);
for (let before = null; ; await new Promise((wake) => setTimeout(wake, PERIOD_MS))) {
  try {
    const now = await scrape();
    // After a restart the counts begin again.
    const isSameRun = before && now.get("uptime_seconds") > before.get("uptime_seconds");
    const step = stepOf(now, isSameRun ? before : now);
    advances.forEach((advance) => advance(step));
    showStatus(now);
    before = now;
    byId("tenants").hidden = !now.has("tenants");
    await showTenants();
  } catch {
    say("status", "The server does not answer.", true);
  }
}
