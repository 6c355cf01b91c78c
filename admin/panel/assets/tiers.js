// Lists who is in which tier. The list may be millions long, so the server searches and pages it.

import { openClient } from './client.js';
import { $, badge, empty, h, key, render } from './dom.js';
import { exact, looksLikeAddress, tierTone, visible } from './format.js';
import { origin, state, wantClients } from './state.js';

const pageSize = 50;
const typingMillis = 200;

let search = '';
let cursors = ['']; // where each page up to the one on show starts
let timer;

function turnTo(pages) {
  cursors = pages;
  drawTiers();
}

export function drawTiers() {
  const loaded = wantClients({ list: 'clients', search, after: cursors.at(-1), limit: pageSize });
  $('members').ariaBusy = String(!loaded);
  if (!loaded) return;
  const { clients, clientPage } = state.rules;
  if (clients.length === 0 && cursors.length > 1) return turnTo(cursors.slice(0, -1)); // the list has shrunk
  render($('members'),
    clients.length === 0 ? empty(search ? 'No client matches.' : 'No tier lists a client.') : h('ul', { class: 'list' }, clients.map(drawMember)),
    (clientPage.next || cursors.length > 1) && drawPages(clients.length, clientPage));
}

function drawMember(member) {
  return h('li', { 'data-key': key(member.client, member.tier) },
    h('button', { class: 'item', onclick: () => openClient({ [looksLikeAddress(member.client) ? 'address' : 'key']: member.client }) },
      h('span', { class: 'grow' },
        h('span', { class: 'name clip' }, visible(member.client)),
        h('span', { class: 'muted' }, origin(member), member.under && `, then ${member.under}`)),
      member.lifted ? badge('block lifted') : badge(member.tier, tierTone(member.tier))));
}

function drawPages(length, { total, next }) {
  const before = (cursors.length - 1) * pageSize;
  const button = (label, pages) => {
    const turn = () => {
      turnTo(pages);
      scrollTo(0, 0);
    };
    return h('button', { 'aria-label': `${label} page`, 'aria-disabled': String(!pages), onclick: () => pages && turn() }, label);
  };
  return h('div', { class: 'heading pages' },
    h('span', { class: 'muted' }, `${exact(before + 1)} to ${exact(before + length)} of ${exact(total)}`),
    h('span', { class: 'buttons' }, button('Previous', before > 0 && cursors.slice(0, -1)), button('Next', next && [...cursors, next])));
}

$('tiers-filter').oninput = () => {
  clearTimeout(timer);
  timer = setTimeout(() => {
    search = $('tiers-filter').value.trim();
    turnTo(['']);
  }, typingMillis);
};
