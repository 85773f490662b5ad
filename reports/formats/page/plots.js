"use strict";

function drawn(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function makeScale(numbers, isLog, from, to) {
  const usable = numbers.filter((value) => Number.isFinite(value) && (!isLog || value > 0));
  const seen = usable.length ? usable.map((value) => (isLog ? Math.log10(value) : value)) : [0];
  let [low, high] = [Math.min(...seen), Math.max(...seen)];
  if (isLog) [low, high] = [Math.floor(low), Math.floor(high) + 1];
  if (low === high) [low, high] = [low - 1, high + 1];
  const place = (value) => from + ((to - from) * (value - low)) / (high - low);
  const step = isLog ? Math.ceil((high - low) / 6) : (high - low) / 4;
  const ticks = Array.from({ length: Math.floor((high - low) / step + 1e-9) + 1 }, (_, i) => low + i * step);
  return {
    // NaN lies at the far end, and zero at the near one.
    at: (value) => (Number.isFinite(value) ? place(isLog ? Math.max(low, Math.log10(value)) : value) : to),
    ticks: ticks.map((value) => [place(value), isLog ? `1e${value}` : value.toPrecision(4)]),
  };
}

function tip(label, value, reference) {
  return drawn("title", {}, `${label}: ${value}, against ${reference}`);
}

function shortLabel(label) {
  return label.replace(/^.*?\.(\d+\.)/, "$1").replace(/^(model|transformer)\./, "").replace(/^embed_tokens$/, "embed");
}

function linePlot({ labels, values, reference, isLog, culprit }) {
  const [width, height, left, right, bottom] = [640, 200, 46, 596, 172];
  const scale = makeScale([...values, ...reference], isLog, bottom, 20);
  const x = (i) => left + 14 + ((right - left - 28) * i) / Math.max(1, labels.length - 1);
  const points = (numbers) => numbers.map((value, i) => `${x(i)},${scale.at(value)}`).join(" ");
  const svg = drawn("svg", { viewBox: `0 0 ${width} ${height}`, role: "img" });
  for (const [y, text] of scale.ticks) {
    svg.append(drawn("line", { class: "rule", x1: left, x2: right, y1: y, y2: y }));
    svg.append(drawn("text", { x: left - 5, y: y + 4, "text-anchor": "end" }, text));
  }
  svg.append(drawn("polyline", { class: "cell", points: points(values) }));
  svg.append(drawn("polyline", { class: "reference", points: points(reference) }));
  labels.forEach((label, i) => {
    const [cx, cy] = [x(i), scale.at(values[i])];
    svg.append(drawn("circle", { cx, cy, r: 2.5 }, tip(label, values[i], reference[i])));
    if (i % Math.ceil(labels.length / 10) === 0) {
      svg.append(drawn("text", { x: cx, y: bottom + 16, "text-anchor": "middle", "font-size": 10 }, shortLabel(label)));
    }
    if (label === culprit) {
      const side = i > labels.length / 3 ? { x: cx - 12, "text-anchor": "end" } : { x: cx + 12 };
      svg.append(drawn("circle", { class: "culprit", cx, cy, r: 7 }));
      svg.append(drawn("text", { class: "named", y: cy - 6, ...side }, `first wrong: ${label}`));
    }
  });
  return svg;
}

function rankPlot({ labels, values, reference, culprit }) {
  const [left, row] = [250, 17];
  const bottom = row * labels.length + 4;
  const scale = makeScale([...values, ...reference], true, left, 610);
  const svg = drawn("svg", { viewBox: `0 0 640 ${bottom + 20}`, role: "img" });
  for (const [x, text] of scale.ticks) {
    svg.append(drawn("line", { class: "rule", x1: x, x2: x, y1: 0, y2: bottom }));
    svg.append(drawn("text", { x, y: bottom + 14, "text-anchor": "middle" }, text));
  }
  const y = (i) => row * i + 10;
  svg.append(drawn("polyline", { class: "reference", points: reference.map((value, i) => `${scale.at(value)},${y(i)}`).join(" ") }));
  labels.forEach((label, i) => {
    const style = label === culprit ? "named" : "";
    svg.append(drawn("text", { class: style, x: left - 10, y: y(i) + 4, "text-anchor": "end" }, shortLabel(label)));
    svg.append(drawn("circle", { cx: scale.at(values[i]), cy: y(i), r: 3.5 }, tip(label, values[i], reference[i])));
  });
  return svg;
}
