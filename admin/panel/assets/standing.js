// Shows what blocks the drawer's client and which tier it is in, and changes either.

import { $, badge, h, key, option, render } from './dom.js';
import { confirmed, report, say } from './feedback.js';
import { breadth, looksLikeAddress, tierTone, visible } from './format.js';
import { change, origin, state } from './state.js';

const status = $('client-status');
const move = $('move').elements;

let shown; // what client.js last learnt

export function forgetStanding() {
  shown = null;
  render($('client-tier'));
  $('move').reset();
  $('move').hidden = true;
}

export function drawStanding(client) {
  // "Blocked for 1 hour" must not outlast the block, whoever ended it.
  const changed = shown && key(shown.standing.block, shown.standing.listing) !== key(client.standing.block, client.standing.listing);
  if (changed && status.className !== 'bad') render(status);
  shown = client;
  const { block, lifted } = client.standing;
  render($('client-tier'), block && drawBlock(block), lifted && drawLifted(), drawTier(), drawCaveat());
  render(move.tier, option('', 'Choose…'), state.rules.tiers.filter((name) => name !== 'blocked').map((name) => option(name)));
  $('move').hidden = !client.usage.client;
  $('block').hidden = Boolean(block) && isOwn(block);
}

const isOwn = (entry) => entry.client === shown.usage.client;

// cause says where an entry comes from, and whose it is if it is not the client's own.
const cause = (entry) => h('span', { class: 'muted grow' }, h('span', {},
  !isOwn(entry) && [`by its ${entry.client.includes('/') ? 'network' : 'address'} `, h('span', { class: 'name' }, entry.client), ', '],
  origin(entry)));

function drawBlock(block) {
  return h('p', { class: 'line', 'data-key': 'block' }, badge('blocked', 'bad'), cause(block),
    h('button', { id: 'unassign', onclick: () => unblock(block) }, 'Unblock'));
}

function drawLifted() {
  const restorable = shown.standing.listing?.source !== 'runtime' || !isOwn(shown.standing.listing); // or else Undo comes first
  return h('p', { class: 'line', 'data-key': 'lifted' }, h('span', { class: 'muted grow' }, 'The file blocks it, but that was lifted at runtime.'),
    restorable && h('button', { id: 'restore', onclick: restoreBlock }, 'Restore block'));
}

function drawTier() {
  const { given, tierChosen, standing: { block, listing } } = shown;
  const tier = listing?.tier ?? given;
  if (block && !tier) return null;
  return h('p', { class: 'line', 'data-key': 'tier' },
    tier ? [block ? 'Then tier' : 'Tier', badge(tier, tierTone(tier))] : 'No tier: the base limits apply.',
    listing ? cause(listing) : tier && h('span', { class: 'muted' }, tierChosen ? 'as chosen below' : 'as the application last gave it'),
    listing?.source === 'runtime' && h('button', { id: block ? 'undo' : 'unassign', onclick: () => undoMove(listing) }, 'Undo'));
}

function drawCaveat() {
  const { who, usage: { client }, standing: { countedAs } } = shown;
  const note = (text) => h('p', { class: 'muted' }, text);
  if (!client) {
    return note(looksLikeAddress(who.key)
      ? 'A tier can’t list a key that reads as an address, so this client can’t be moved or blocked by its key.'
      : 'This key is not valid text, so the panel can’t read its counters or move it. Have the key function encode it.');
  }
  if (!countedAs?.includes('/')) return null;
  return note(client === countedAs
    ? `It is counted as ${client}, which is also what Move and Block cover.`
    : `Its counters are those of all of ${countedAs}, but a move or a block covers only ${client}.`);
}

// warningAbout says why a change to a listed name needs confirming, if it does.
function warningAbout(name) {
  const covered = breadth(name, state.rules.ipv6Prefix);
  if (covered) return `${name} is not one client: it is ${covered}.`;
  if (name !== shown.usage.client || shown.usage.many) return `This is for every call from ${name}, not one client’s.`;
  return shown.unseen && shown.who.key && `No client with the key ${visible(name)} has been seen.`;
}

// act makes a change once any warning is confirmed. If that takes away the button that
// was pressed, the focus goes to the one that reverses it.
async function act(one, { verb, question, done, blocks = false, caution }) {
  const warning = warningAbout(one.client) || caution;
  if (warning && !(await confirmed(`${warning} ${question}`, verb))) return;
  await report(change(one), done, status);
  if (status.className === 'good' && !blocks && shown?.standing.block) say(`${done} It is still blocked.`, 'warn', status);
  const focused = document.activeElement;
  if (focused.matches('button, select') && focused.checkVisibility()) return;
  const reverse = blocks ? $('unassign') : $('block');
  reverse?.focus();
}

function assign(tier) {
  const lasts = `for ${move.for.selectedOptions[0].text}`;
  act({ op: 'assign', client: shown.usage.client, tier, for: move.for.value }, tier === 'blocked'
    ? { verb: 'Block', question: `Block it ${lasts}?`, done: `Blocked ${lasts}.`, blocks: true }
    : { verb: 'Move', question: `Move it to ${tier} ${lasts}?`, done: `Moved to ${tier} ${lasts}.` });
}

const unblock = ({ client }) =>
  act({ op: 'unblock', client }, { verb: 'Unblock', question: 'Lift its block?', done: `Lifted the block on ${visible(client)}.` });

// A move for good is likely a customer's plan, and its Undo slides under a double click on Unblock.
const undoMove = ({ client, tier, expires }) => act({ op: 'unassign', client },
  { verb: 'Undo', question: `Undo its move to ${tier}?`, done: 'The move is undone.', caution: !expires && 'It was moved for good.' });

const restoreBlock = () =>
  act({ op: 'unassign', client: shown.usage.client }, { verb: 'Block', question: 'Restore its block?', done: 'The file’s block holds again.', blocks: true });

$('move').onsubmit = (event) => {
  event.preventDefault();
  assign(move.tier.value);
};
$('block').onclick = () => assign('blocked');
