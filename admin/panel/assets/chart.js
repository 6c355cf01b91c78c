// Draws calls per second as stacked bars.

import { $, h, render } from './dom.js';
import { rate } from './format.js';

export const kinds = { allowed: 'Allowed', refused: 'Refused', shadowed: 'Shadow refusals', errors: 'Failed' };

// kindsIn leaves out failures while there are none, which is nearly always.
export const kindsIn = (rates) => Object.keys(kinds).filter((kind) => kind !== 'errors' || rates.some((r) => r.errors > 0));

let shown = [];
let picked = null; // the start of the bar under the pointer or the arrow keys

// ceiling returns a round number, with a round half, that is no less than n.
function ceiling(n) {
  const power = 10 ** Math.floor(Math.log10(n));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= n);
}

const peak = (rates) => Math.max(...rates.map((r) => r.allowed + r.refused + r.errors));

// bars draws rates as they stack. Shadowed calls are among the allowed ones.
export function bars(rates, top = peak(rates) || 1) {
  return h('svg', { viewBox: `0 0 ${rates.length} 100`, preserveAspectRatio: 'none', 'aria-hidden': 'true' },
    rates.map((r, x) => {
      const shadowed = Math.min(r.shadowed, r.allowed);
      let y = 100;
      return h('g', { class: r.start === picked && 'picked' },
        Object.entries({ allowed: r.allowed - shadowed, shadowed, refused: r.refused, errors: r.errors }).map(([kind, n]) => {
          const height = (100 * n) / top;
          return n > 0 && h('rect', { class: kind, x: x + 0.12, width: 0.76, y: (y -= height), height });
        }));
    }));
}

export function drawChart(rates = shown) {
  shown = rates;
  const top = ceiling(Math.max(1, peak(rates)));
  const at = rates.find((r) => r.start === picked);
  const time = (r, seconds) => new Date(r.start).toLocaleTimeString([], { timeStyle: seconds ? 'medium' : 'short' });
  render($('chart'),
    h('div', { class: 'y-axis', 'aria-hidden': 'true' }, [top, top / 2, 0].map((n) => h('span', {}, rate(n)))),
    h('div', { class: at ? 'plot picking' : 'plot' }, bars(rates, top)),
    h('div', { class: 'x-axis', 'aria-hidden': 'true' }, [time(rates[0]), time(rates[rates.length >> 1]), 'now'].map((t) => h('span', {}, t))));
  render($('legend'),
    at && h('span', {}, time(at, true)),
    kindsIn(rates).map((kind) => h('span', { class: `dot ${kind}` }, kinds[kind], at && h('b', {}, ` ${rate(at[kind])}`))));
}

function pick(index) {
  const start = shown[index]?.start ?? null;
  if (start === picked) return;
  picked = start;
  drawChart();
}

const chart = $('chart');
chart.onpointermove = (event) => {
  const { left, width } = chart.querySelector('.plot').getBoundingClientRect();
  pick(Math.floor(((event.clientX - left) / width) * shown.length));
};
chart.onpointerleave = chart.onblur = () => pick(-1);
chart.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const index = shown.findIndex((r) => r.start === picked);
  if (step) pick(index < 0 ? shown.length - 1 : Math.max(0, Math.min(shown.length - 1, index + step)));
};
