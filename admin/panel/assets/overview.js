// Shows the fleet's last five minutes: rates, the most-refused clients and the busiest rows.

import { bars, drawChart, kinds, kindsIn } from './chart.js';
import { openClient } from './client.js';
import { $, badge, empty, h, Pager, render } from './dom.js';
import { count, exact, limitName, plural, rate, tierTone, visible } from './format.js';
import { inFiveMinutes, storeHealth } from './health.js';
import { refusedClients } from './refused.js';
import { state, wantClients } from './state.js';

const clientPages = new Pager(6, drawOverview);
const rowPages = new Pager(6, drawOverview);
let charted = null; // a row's name, or null for every call

const perKind = (value) => Object.fromEntries(Object.keys(kinds).map((kind) => [kind, value(kind)]));
const sum = (list) => perKind((kind) => list.reduce((total, calls) => total + (calls[kind] ?? 0), 0));

// rates gives each point in calls per second. The last is still filling, and processes
// report a second late, so it errs low and the tiles leave it out.
function rates(row) {
  const { points, intervalSeconds } = state.activity;
  return points.map((point) => {
    const calls = row === null ? point : point.rows[row];
    return { start: point.start, ...perKind((kind) => (calls?.[kind] ?? 0) / intervalSeconds) };
  });
}

export function drawOverview() {
  wantClients({ list: 'none' });
  drawTiles();
  render($('chart-title'), 'Calls per second', charted !== null && [
    ' in ', h('span', { class: 'name' }, charted),
    h('button', { class: 'quiet', onclick: () => chart(null) }, 'Show all'),
  ]);
  drawChart(rates(charted));
  drawRefused();
  drawBusiest();
}

function chart(row) {
  charted = row;
  drawOverview();
  $('chart').parentElement.scrollIntoView({ block: 'nearest' });
}

function drawTiles() {
  const lately = sum(rates(null).slice(-3, -1));
  const tile = (label, tone, value, note) =>
    h('div', { class: 'card' }, h('dt', { class: tone && `dot ${tone}` }, label), h('dd', { class: 'figure' }, value), h('dd', { class: 'muted' }, note));
  const store = storeHealth();
  render($('tiles'),
    kindsIn(state.activity.points).map((kind) =>
      tile(kinds[kind], kind, [rate(lately[kind] / 2), h('small', {}, ' /s')], `${count(inFiveMinutes(kind))} in 5 minutes`)),
    tile('Store', store.tone, store.value, store.note));
}

function drawRefused() {
  const clients = refusedClients();
  render($('refused'), clients.length === 0 ? empty('Nobody has been refused.') : clientPages.list(clients, (c) => {
    const name = c.who.key ?? c.who.address;
    const causes = new Set(c.causes.map((r) => (r.row ? limitName(r.row, r.name) : blockCause(c, r))));
    return h('li', { 'data-key': c.id }, h('button', { class: 'item', onclick: () => openClient(c.who) },
      h('span', { class: 'grow' },
        h('span', { class: 'line' }, h('span', { class: 'name clip' }, visible(name)), c.who.address && badge('address'), c.tier && badge(c.tier, tierTone(c.tier))),
        h('span', { class: 'muted clip' }, [...causes].join(', '))),
      figure(c.total, c.shadow ? 'would refuse' : 'refused', c.shadow ? 'warn' : 'bad')));
  }));
}

const blockCause = (client, { via }) => `${client.tier === 'blocked' ? 'blocked tier' : 'was blocked'}${via ? `, by ${via}` : ''}`;

const figure = (n, label, tone = '') =>
  h('span', { class: 'amount', title: exact(n) }, h('b', { class: n > 0 && tone }, count(n)), h('span', { class: 'muted' }, label));

function whyNoRows() {
  if (inFiveMinutes('errors') > 0) return `${plural(inFiveMinutes('errors'), 'call')} failed, and no other has met a row.`;
  return inFiveMinutes('allowed') + inFiveMinutes('refused') > 0 ? 'No call has met a row.' : 'No calls yet.';
}

function drawBusiest() {
  const entries = state.activity.points.flatMap((point) => Object.entries(point.rows));
  const rows = [...Map.groupBy(entries, ([name]) => name)].map(([name, list]) => ({ name, ...sum(list.map(([, calls]) => calls)) }));
  rows.sort((a, b) => b.allowed + b.refused - (a.allowed + a.refused));
  render($('busiest'), rows.length === 0 ? empty(whyNoRows()) : rowPages.list(rows, (row) =>
    h('li', { 'data-key': row.name },
      h('button', { class: 'item', 'aria-pressed': String(row.name === charted), onclick: () => chart(row.name === charted ? null : row.name) },
        h('span', { class: 'grow' },
          h('span', { class: 'name clip' }, row.name),
          row.shadowed > 0 && h('span', { class: 'muted clip' }, `shadow would refuse ${count(row.shadowed)}`)),
        h('span', { class: 'spark' }, bars(rates(row.name))),
        figure(row.allowed, 'allowed'), figure(row.refused, 'refused', 'bad')))));
}
