// Utilities for every served page: authenticated requests, and DOM construction that never parses text as HTML.

const token = new URLSearchParams(location.search).get("token") ?? "";

/** Return `path` with the access token in its query, for an <img> or a link, which cannot send a header. */
export const appendToken = (path) => `${path}${path.includes("?") ? "&" : "?"}token=${encodeURIComponent(token)}`;

/** GET `path`, or POST `body` to it. Resolves to the JSON response, or throws an Error with a message and a code. */
export async function fetchJson(path, body) {
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const options = body === undefined ? { headers } : { headers, method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("Skymend does not answer. Start it again, and open the new address that it prints.");
  });
  if (response.ok) return response.json();
  const errorBody = await response.json().catch(() => ({}));
  const message = errorBody.detail ?? `Skymend failed with status ${response.status}: see its terminal.`;
  throw Object.assign(new Error(message), { code: errorBody.code });
}

/** Create an element, hyperscript style: h("button", {class: "primary", onclick}, "Save"). Omits null and false. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return setChildren(element, ...children);
}

/** Replace the children of `element` and return it. Flattens arrays, and omits null and false. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}
