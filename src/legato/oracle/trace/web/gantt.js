// Draws the trace that page.py embeds. Times are microseconds, and lengths CSS pixels.
const trace = JSON.parse(document.getElementById("data").textContent);
const [chart, tooltip] = ["chart", "tooltip"].map((id) => document.getElementById(id));
const pen = chart.getContext("2d");

const EDGES = trace.states.length + 1; // for each task: the bounds of its states
const RANK_TRACKS = trace.namesInRank.length;
const RANKS = trace.tracks.length / RANK_TRACKS;
const RANK_STRIP = RANKS > 1 ? 20 : 0; // for the ranks' names
const GUTTER = RANK_STRIP + 64; // and for the tracks'
const BAND = 20; // the height of the axis, of the layers and of the stages
const TOP = 3 * BAND + 2;
const ROW = Math.max(4, Math.min(48, Math.floor(540 / trace.tracks.length)));
const HEIGHT = TOP + ROW * trace.tracks.length;
const NARROWEST_VIEW = Math.min(0.05, trace.duration);
const INK = "#1c2430";
const BAND_COLOURS = ["#eef1f5", "#d9dee6"];
const COLOURS = trace.states.map(([, hex]) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));

const view = { start: 0, length: trace.duration };
let pointer = null; // the last pointer event over the chart
let framePending = false;

const plotWidth = () => Math.max(1, chart.clientWidth - GUTTER);
const xOf = (time) => GUTTER + ((time - view.start) / view.length) * plotWidth();
const clampedX = (time) => clamp(xOf(time), GUTTER, chart.clientWidth);
const timeAt = (x) => view.start + ((x - GUTTER) / plotWidth()) * view.length;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const figure = (time, digits = 2) =>
  time.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });

// The text. Strings enter the page only as text nodes.

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function swatch(colour) {
  return Object.assign(element("span"), { className: "swatch", style: `background: ${colour}` });
}

function writeSummary() {
  const fill = (id, ...children) => document.getElementById(id).append(...children);
  const row = (cells, index) => element("tr", ...cells.map((cell) => element(index ? "td" : "th", cell)));
  document.title = `${trace.model} · Legato trace`;
  fill("model", trace.model);
  fill("setting", trace.setting);
  fill("findings", trace.findings.join("\n"));
  fill("legend", ...trace.states.map(([name, colour]) => element("li", swatch(colour), name)));
  fill("table", ...trace.table.map(row));
  fill("key", trace.key.join("\n"));
}

// The chart.

// The index of the last edge at or before `time`, or -1.
function edgeBefore(edges, time) {
  let [low, high] = [0, edges.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (edges[middle] <= time) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// One line of pixels for each track, each mixing the colours of the states within it. That is quicker
// than a rectangle for each state, and stays true to their shares where they are thinner than a pixel.
function paintTracks(columns) {
  const image = new ImageData(columns, trace.tracks.length);
  const ink = new Float32Array(3 * columns);
  const scale = columns / view.length;
  trace.tracks.forEach(({ edges }, row) => {
    ink.fill(0);
    for (let edge = Math.max(0, edgeBefore(edges, view.start)); edge < edges.length; edge++) {
      const left = Math.max(0, (edges[edge] - view.start) * scale);
      if (left >= columns) break;
      const colour = COLOURS[edge % EDGES];
      if (!colour) continue; // between two tasks
      const right = Math.min(columns, (edges[edge + 1] - view.start) * scale);
      for (let column = Math.floor(left); column < right; column++) {
        const share = Math.min(right, column + 1) - Math.max(left, column);
        for (let channel = 0; channel < 3; channel++) ink[3 * column + channel] += share * (255 - colour[channel]);
      }
    }
    for (let column = 0, at = 4 * row * columns; column < columns; column++, at += 4) {
      for (let channel = 0; channel < 3; channel++) image.data[at + channel] = 255 - ink[3 * column + channel];
      image.data[at + 3] = 255;
    }
  });
  const lines = new OffscreenCanvas(image.width, image.height);
  lines.getContext("2d").putImageData(image, 0, 0);
  return lines;
}

function drawTracks() {
  pen.imageSmoothingEnabled = false;
  pen.drawImage(paintTracks(Math.ceil(plotWidth() * devicePixelRatio)), GUTTER, TOP, plotWidth(), HEIGHT - TOP);
  const rowsPerName = ROW >= 16 ? 1 : Math.ceil(32 / ROW);
  pen.textAlign = "right";
  trace.tracks.forEach((_, row) => {
    const place = row % RANK_TRACKS;
    const y = Math.min(TOP + (row + 0.5) * ROW, TOP + (row - place + RANK_TRACKS) * ROW - 12, HEIGHT - 6);
    pen.fillStyle = INK;
    if (place % rowsPerName === 0) pen.fillText(trace.namesInRank[place], GUTTER - 6, y, GUTTER - RANK_STRIP - 8);
    pen.fillStyle = "#fff";
    if (ROW > 8) pen.fillRect(GUTTER, TOP + (row + 1) * ROW - 1, plotWidth(), 1);
  });
}

function drawRanks() {
  const height = RANK_TRACKS * ROW;
  pen.textAlign = "center";
  for (let rank = 0, top = TOP; rank < RANKS; rank++, top += height) {
    pen.fillStyle = BAND_COLOURS[rank % 2];
    pen.fillRect(0, top, RANK_STRIP - 2, height);
    pen.fillStyle = INK;
    if (rank) pen.fillRect(GUTTER, top - 1, plotWidth(), 1);
    pen.save();
    pen.translate(RANK_STRIP / 2 - 1, top + height / 2);
    pen.rotate(-Math.PI / 2);
    pen.fillText(`rank ${rank}`, 0, 0, height);
    pen.restore();
  }
}

function drawBand(title, top, intervals) {
  pen.textAlign = "center";
  intervals.forEach(([label, start, end], index) => {
    const [left, right] = [clampedX(start), clampedX(end)];
    pen.fillStyle = BAND_COLOURS[index % 2];
    pen.fillRect(left, top + 1, right - left, BAND - 1);
    pen.fillStyle = INK;
    const fits = pen.measureText(label).width + 2 < right - left;
    if (fits) pen.fillText(label, (left + right) / 2, top + BAND / 2 + 1);
  });
  pen.textAlign = "right";
  pen.fillText(title, GUTTER - 6, top + BAND / 2 + 1);
}

function drawRoutingGaps() {
  pen.fillStyle = trace.gapColour;
  for (const [start, end] of trace.gaps) pen.fillRect(clampedX(start), TOP - 5, clampedX(end) - clampedX(start), 4);
}

function drawAxis() {
  const least = (view.length / plotWidth()) * 90;
  const power = Math.floor(Math.log10(least));
  const interval = [1, 2, 5, 10].map((factor) => factor * 10 ** power).find((each) => each >= least);
  pen.fillStyle = INK;
  pen.textAlign = "left";
  for (let tick = Math.ceil(view.start / interval); tick * interval < view.start + view.length; tick++) {
    const x = Math.round(xOf(tick * interval));
    const label = figure(tick * interval, Math.max(0, -power));
    pen.fillRect(x, 4, 1, BAND - 4);
    if (x + 4 + pen.measureText(label).width < chart.clientWidth) pen.fillText(label, x + 4, BAND / 2);
  }
  pen.textAlign = "right";
  pen.fillText("µs", GUTTER - 6, BAND / 2);
}

// The task under the pointer, if any.
function hovered() {
  if (!pointer || pointer.offsetX < GUTTER) return null;
  const row = Math.floor((pointer.offsetY - TOP) / ROW);
  const track = trace.tracks[row];
  const edge = track ? edgeBefore(track.edges, timeAt(pointer.offsetX)) : -1;
  if (edge < 0 || edge % EDGES === EDGES - 1) return null;
  const index = Math.floor(edge / EDGES);
  const edges = track.edges.slice(index * EDGES, (index + 1) * EDGES);
  return { row, edges, title: `${track.name}: ${track.tasks[index]}` };
}

function drawHover() {
  const task = hovered();
  tooltip.hidden = !task;
  if (!task) return;
  const { row, edges, title } = task;
  const [start, end] = [edges[0], edges.at(-1)];
  pen.strokeStyle = "#d1204a";
  pen.lineWidth = 2;
  pen.strokeRect(clampedX(start), TOP + row * ROW - 1, clampedX(end) - clampedX(start), ROW + 1);
  tooltip.replaceChildren(
    element("div", title),
    element("div", `${figure(end - start)} µs, from ${figure(start)} to ${figure(end)}`),
    ...trace.states.map(([name, colour], state) =>
      element("div", swatch(colour), `${figure(edges[state + 1] - edges[state])} µs ${name}`),
    ),
  );
  const beside = (at, size, room) => `${at + 16 + size > room ? Math.max(0, at - 16 - size) : at + 16}px`;
  tooltip.style.left = beside(pointer.clientX, tooltip.offsetWidth, document.documentElement.clientWidth);
  tooltip.style.top = beside(pointer.clientY, tooltip.offsetHeight, innerHeight);
}

function draw() {
  framePending = false;
  chart.width = chart.clientWidth * devicePixelRatio; // which also clears it
  chart.height = HEIGHT * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawAxis();
  drawBand("layer", BAND, trace.layers);
  drawBand("op", 2 * BAND, trace.stages);
  drawRoutingGaps();
  drawTracks();
  if (RANKS > 1) drawRanks();
  drawHover();
  document.getElementById("range").value = `${figure(view.start)} to ${figure(view.start + view.length)} µs`;
}

function requestDraw() {
  if (!framePending) requestAnimationFrame(draw);
  framePending = true;
}

// The controls.

function pan(time) {
  view.start = clamp(view.start + time, 0, trace.duration - view.length);
  requestDraw();
}

// Keeps the time `fixed` where it is on the screen.
function zoom(factor, fixed = view.start + view.length / 2) {
  const length = clamp(view.length / factor, NARROWEST_VIEW, trace.duration);
  const shift = (fixed - view.start) * (1 - length / view.length);
  view.length = length;
  pan(shift);
}

function showWholeStep() {
  Object.assign(view, { start: 0, length: trace.duration });
  requestDraw();
}

function onWheel(event) {
  event.preventDefault();
  const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
  zoom(2 ** ((-event.deltaY * pixels) / 250), timeAt(Math.max(GUTTER, event.offsetX)));
  pan(((event.deltaX * pixels) / plotWidth()) * view.length);
}

function onPointerMove(event) {
  if (pointer && chart.hasPointerCapture(event.pointerId)) pan(timeAt(pointer.clientX) - timeAt(event.clientX));
  pointer = { offsetX: event.offsetX, offsetY: event.offsetY, clientX: event.clientX, clientY: event.clientY };
  requestDraw();
}

function onPointerLeave() {
  pointer = null;
  requestDraw();
}

const KEYS = {
  "+": () => zoom(2),
  "=": () => zoom(2),
  "-": () => zoom(1 / 2),
  ArrowLeft: () => pan(-view.length / 4),
  ArrowRight: () => pan(view.length / 4),
};

writeSummary();
chart.style.height = `${HEIGHT}px`;
chart.addEventListener("wheel", onWheel, { passive: false });
chart.addEventListener("pointerdown", (event) => chart.setPointerCapture(event.pointerId));
chart.addEventListener("pointermove", onPointerMove);
chart.addEventListener("pointerleave", onPointerLeave);
chart.addEventListener("dblclick", showWholeStep);
document.getElementById("reset").addEventListener("click", showWholeStep);
addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || event.altKey || KEYS[event.key]?.());
addEventListener("resize", requestDraw);
draw();
