// The dashboard polls /status and renders it. Values from the server are inserted as text, never as markup.

const REFRESH_INTERVAL_MS = 2000;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
// The plot area within each chart's 300 x 110 viewBox.
const PLOT_AREA = { left: 40, bottom: 90, width: 254, height: 80 };

let adminKey = "";

const findElement = (selector) => document.querySelector(selector);
const formatDecimal = (value) => value.toFixed(2);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(0)}%`;
const formatTimestamp = (seconds) => new Date(1000 * seconds).toLocaleString();

function formatSignedPercent(fraction) {
  const sign = fraction >= 0 ? "+" : "";
  return `${sign}${(100 * fraction).toFixed(1)}%`;
}

function formatDuration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(0)} seconds`;
  if (seconds < 7200) return `${(seconds / 60).toFixed(0)} minutes`;
  return `${(seconds / 3600).toFixed(0)} hours`;
}

/** Returns the JSON body of GET `path`. Shows the key form if the server requires a key, and throws on any error. */
async function fetchJson(path) {
  const headers = adminKey ? { Authorization: `Bearer ${adminKey}` } : {};
  const response = await fetch(path, { headers });
  const body = await response.json();
  const needsKey = [401, 403].includes(response.status);
  findElement("#key-form").hidden = !needsKey;
  if (needsKey) throw new Error("This page needs the admin key.");
  // `detail` is a list of problems in a 422 response, and otherwise a string.
  if (!response.ok) throw new Error(body.detail[0].msg ?? body.detail);
  return body;
}

/** Replaces the body of the table `tableId` with `rows`, each an array of cell texts. */
function renderTable(tableId, rows) {
  const tableBody = findElement(`#${tableId} tbody`);
  tableBody.replaceChildren();
  for (const cellTexts of rows) {
    const row = tableBody.insertRow();
    for (const text of cellTexts) row.insertCell().textContent = text;
  }
}

/** Shows the card `cardId` with a headline `figure` and a `caption`. */
function renderCard(cardId, figure, caption) {
  findElement(`#${cardId}`).hidden = false;
  findElement(`#${cardId} .figure`).textContent = figure;
  findElement(`#${cardId} .caption`).textContent = caption;
}

function hideCard(cardId) {
  findElement(`#${cardId}`).hidden = true;
}

function createSvgElement(tagName, attributes, text = "") {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

/** Plots the field `metric` of `dailyStats` in the card with that id. `formatValue` formats the labels. */
function renderChart(metric, dailyStats, formatValue) {
  const svg = findElement(`#${metric} svg`);
  const plottedStats = dailyStats.filter((stats) => stats[metric] !== null);
  if (plottedStats.length === 0) {
    renderCard(metric, "No data yet", "");
    svg.replaceChildren();
    return;
  }

  const values = plottedStats.map((stats) => stats[metric]);
  const firstDay = plottedStats[0].day;
  const lastDay = plottedStats.at(-1).day;
  const isLatestDay = lastDay === dailyStats.at(-1).day;
  renderCard(metric, formatValue(values.at(-1)), isLatestDay ? `${lastDay} (UTC), so far` : `${lastDay} (UTC)`);

  const minValue = Math.min(0, ...values);
  const maxValue = Math.max(...values, minValue + 1e-9);
  const timeSpanMs = Math.max(Date.parse(lastDay) - Date.parse(firstDay), 1);
  const points = plottedStats.map((stats) => {
    const offsetMs = Date.parse(stats.day) - Date.parse(firstDay);
    const x = PLOT_AREA.left + (PLOT_AREA.width * offsetMs) / timeSpanMs;
    const y = PLOT_AREA.bottom - (PLOT_AREA.height * (stats[metric] - minValue)) / (maxValue - minValue);
    return [x, y];
  });
  svg.setAttribute("aria-label", values.map(formatValue).join(", "));
  svg.replaceChildren(
    createSvgElement("polyline", { points: points.join(" ") }),
    ...points.map(([cx, cy]) => createSvgElement("circle", { cx, cy, r: 2.5 })),
    createSvgElement("text", { x: 0, y: 14 }, formatValue(maxValue)),
    createSvgElement("text", { x: 0, y: 93 }, formatValue(minValue)),
    createSvgElement("text", { x: PLOT_AREA.left, y: 108 }, firstDay),
    createSvgElement("text", { x: 300, y: 108, "text-anchor": "end" }, plottedStats.length > 1 ? lastDay : ""),
  );
}

function getVerdict(lift) {
  if (lift.low > 0) return "Better";
  if (lift.high < 0) return "Worse";
  return "Inconclusive";
}

/** Shows `comparison`, the latest result of a sequential test or null, in the card `cardId`. */
function renderComparison(cardId, comparison, captionPrefix = "") {
  if (!comparison?.lift) {
    renderCard(cardId, "Too few users", `${captionPrefix}It needs ten in each group, and some reward.`);
    return;
  }
  const { lift, users: userCounts } = comparison;
  const interval = `${formatSignedPercent(lift.low)} to ${formatSignedPercent(lift.high)}`;
  const caption =
    `${captionPrefix}${getVerdict(lift)}: reward per user, ${interval}; ` +
    `${userCounts[0]} users against ${userCounts[1]}. This 95% interval stays valid under repeated checks.`;
  renderCard(cardId, formatSignedPercent(lift.mean), caption);
}

function renderHoldout(comparison) {
  let captionPrefix = "";
  if (comparison) {
    const period = comparison.since ? `, since ${formatTimestamp(comparison.since)}` : "";
    captionPrefix = `Model ${comparison.model} and its refits${period}. `;
  }
  renderComparison("holdout", comparison, captionPrefix);
}

function renderCanary(models, comparison) {
  const canaryModel = models.find((model) => model.status === "canary");
  if (!canaryModel) {
    hideCard("canary");
    return;
  }
  const isCurrent = comparison?.model === canaryModel.version;
  renderComparison("canary", isCurrent ? comparison : null);
}

function renderLatency({ latency, requests: requestCount, failed: failureCount }) {
  if (!latency) {
    renderCard("latency", "No requests yet", "");
    return;
  }
  const caption =
    `The median of the latest ${requestCount} requests. p99 is ${latency.p99.toFixed(1)} ms. ` +
    `The model failed in ${failureCount}.`;
  renderCard("latency", `${latency.p50.toFixed(1)} ms`, caption);
}

function renderShadow(shadowStats) {
  if (!shadowStats?.likes) {
    hideCard("shadow");
    return;
  }
  const caption = `Of ${shadowStats.likes} likes on the existing system's lists.`;
  renderCard("shadow", formatPercent(shadowStats.foreseen), caption);
}

function renderWarnings(lag, outlyingEventCount) {
  const warnings = [];
  if (!lag.steward_up) {
    warnings.push("No maintenance worker is running, so learning, erasure and these statistics are paused.");
  }
  if (lag.learner_behind) {
    const age = formatDuration(lag.learner_lag_seconds);
    warnings.push(`Learning is behind: the oldest event that the model has not learned from arrived ${age} ago.`);
  }
  if (outlyingEventCount) {
    const noun = outlyingEventCount === 1 ? "event" : "events";
    warnings.push(`The charts leave out ${outlyingEventCount} ${noun} dated in the future or far from all others.`);
  }
  const listItems = warnings.map((warning) => {
    const listItem = document.createElement("li");
    listItem.textContent = warning;
    return listItem;
  });
  findElement("#warnings").replaceChildren(...listItems);
}

function renderModels(models) {
  const rows = models.map((model) => [
    model.version,
    model.agent,
    model.origin,
    model.status,
    formatTimestamp(model.since),
    model.reason,
  ]);
  renderTable("models", rows);
}

/** Renders `status`, the body of /status. */
function renderStatus(status) {
  const summary = status.summary ?? {};
  const dailyStats = summary.days ?? [];
  const liveModel = status.models.find((model) => model.status === "live");
  renderWarnings(status.lag, summary.outlying_events);
  findElement("#status").textContent =
    `Model ${liveModel?.version} (${liveModel?.agent}) is live, ` +
    `and has learned from ${status.learned_up_to} of ${status.latest_event} events.`;
  renderChart("reward_per_user", dailyStats, formatDecimal);
  renderChart("visit_length", dailyStats, formatDecimal);
  renderChart("returns", dailyStats, formatPercent);
  renderHoldout(status.holdout);
  renderCanary(status.models, status.trial);
  renderLatency(summary);
  renderShadow(summary.shadow);
  renderModels(status.models);
}

async function refreshStatus() {
  try {
    renderStatus(await fetchJson("status"));
  } catch (error) {
    findElement("#status").textContent = error.message;
  }
}

async function showPreview(userId) {
  const caption = findElement("#preview-caption");
  try {
    const preview = await fetchJson(`preview?user=${encodeURIComponent(userId)}`);
    caption.textContent = `From ${preview.source}, model ${preview.model}. This was not logged.`;
    const rows = preview.items.map((slot, index) => [index + 1, slot.item, slot.score.toPrecision(3)]);
    renderTable("preview", rows);
    findElement("#preview").hidden = false;
  } catch (error) {
    caption.textContent = error.message;
  }
}

findElement("#key-form").onsubmit = (event) => {
  event.preventDefault();
  adminKey = findElement("#key").value;
  refreshStatus();
};

findElement("#preview-form").onsubmit = (event) => {
  event.preventDefault();
  showPreview(findElement("#user").value);
};

refreshStatus();
setInterval(refreshStatus, REFRESH_INTERVAL_MS);
