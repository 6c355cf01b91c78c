// Builds and updates the page. Strings only ever become text nodes and attributes.

export const $ = (id) => document.getElementById(id);

const svgTags = new Set(['svg', 'rect', 'g', 'polyline']);
const present = (children) => children.flat(Infinity).filter(Boolean);

// h makes an element. An element with a data-key is the same one from render to render.
export function h(tag, { onclick = null, ...attributes } = {}, ...children) {
  const node = svgTags.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) node.setAttribute(name, value === true ? '' : value);
  }
  node.onclick = onclick;
  node.append(...present(children));
  return node;
}

// render gives parent these children by editing those that it has, so that a poll
// keeps the focus, the selection and a click that is half made.
export function render(parent, ...children) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = present(children).map((child) => {
    const fresh = child instanceof Node ? child : document.createTextNode(child);
    const old = spare.get(identity(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  const gone = [...spare.values()].flat();
  if (gone.some((node) => node.contains(document.activeElement))) holdFocus(parent);
  for (const node of gone) node.remove();

  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving an element blurs it, so the others move around the focused one.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// holdFocus keeps the keyboard's place, in an element around the focused one that is going.
export function holdFocus(holder) {
  holder.tabIndex = -1;
  holder.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ''}`;

function update(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== 'tabindex') old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  render(old, [...fresh.childNodes]);
  return old;
}

export const key = (...parts) => JSON.stringify(parts);
export const option = (value, label = value) => h('option', { value, 'data-key': value }, label);
export const badge = (text, tone = '') => h('span', { class: `badge ${tone}` }, text);
export const empty = (text) => h('p', { class: 'empty' }, text);

// Pager keeps a list of any length to a page of elements, and a button for more.
export class Pager {
  constructor(size, redraw) {
    this.size = this.shown = size;
    this.redraw = redraw;
  }

  rewind() {
    this.shown = this.size;
  }

  list(items, draw, attributes = {}) {
    const rest = items.length - this.shown;
    const more = () => {
      this.shown += Math.max(this.size, 50);
      this.redraw();
    };
    return [
      h('ul', { class: 'list', ...attributes }, items.slice(0, this.shown).map(draw)),
      rest > 0 && h('button', { class: 'quiet more', onclick: more }, `Show more (${rest.toLocaleString('en')} left)`),
    ];
  }
}
