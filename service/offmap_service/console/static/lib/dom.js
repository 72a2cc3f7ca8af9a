// Building pages. A string only ever becomes a text node, so nobody's text can become markup.

/** h("a.button", {href, onclick}, ...children). Children may be nested in arrays, or be null or false. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Rebuilds `element` only when `data` has changed, so that live updates do not steal the focus or a selection. */
export function refill(element, data, build) {
  const signature = JSON.stringify(data);
  if (element.signature === signature) return;
  element.signature = signature;
  const focused = element.contains(document.activeElement) && document.activeElement;
  fill(element, build(data));
  if (focused) [...element.querySelectorAll(focused.tagName)].find((other) => sameControl(other, focused))?.focus();
}

const sameControl = (a, b) => (a.href ? a.href === b.href : a.textContent === b.textContent);

/** Makes `children` those of `parent`, moving as few as it can. */
export function arrange(parent, children) {
  const focused = document.activeElement;
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement && parent.contains(focused)) focused.focus({ preventScroll: true });
}
