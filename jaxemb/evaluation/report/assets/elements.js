"use strict";
// The scripts share one scope. A user's words reach the page only as text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const card = (title, ...children) => html("article", {}, html("h3", {}, title), ...children);
const count = (number) => number.toLocaleString("en");
const short = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** A function from the range of `values` to that from `start` to `stop`. */
function scale(values, start, stop) {
  const low = Math.min(...values), width = Math.max(...values) - low;
  return (value) => start + (stop - start) * (width ? (value - low) / width : 0.5);
}

/** A card for each model that has this part. A part with a note could not be made. */
function showCards(part, draw) {
  const sources = data.sources.filter((source) => source[part]);
  const body = (found) => (found.note ? html("small", {}, found.note) : draw(found));
  find(`#${part}`).hidden = !sources.length;
  find(`#${part} .cards`).append(...sources.map((source) => card(source.name, body(source[part]))));
}

document.documentElement.lang = data.language;
