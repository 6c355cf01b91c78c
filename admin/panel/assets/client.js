// Shows one client or subject in the drawer, and keeps that up to date.

import { get } from './api.js';
import { $, h, key, option, render } from './dom.js';
import { say } from './feedback.js';
import { visible } from './format.js';
import { show } from './modal.js';
import { lastRefused, refusedSubjects } from './refused.js';
import { drawStanding, forgetStanding } from './standing.js';
import { onChange, onWrite, state } from './state.js';
import { drawUsage, forgetUsage } from './usage.js';

const dialog = $('client');
const status = $('client-status');
const claim = $('claim').elements.tier;

// The client on show: who it is, as {key} or {address}, or a subject as {per, value}; its last
// known refusal; whether the operator has chosen the tier to view it in; and the clients with names like its.
let shown;
let latest; // the load that began last
let loading = false;
let failed = false;

export function openClient(who, tier = '') {
  shown = { who, tier, refusal: null, tierChosen: false, near: null };
  forgetStanding();
  forgetUsage();
  render($('client-kind'), who.per ?? (who.address ? 'Address' : 'Key'));
  render($('client-name'), visible(who.key ?? who.address ?? who.value));
  render($('client-unseen'));
  render($('client-subjects'));
  render(status);
  render(claim, option('', 'None'), state.rules.tiers.map((name) => option(name)));
  $('claim').hidden = true;
  if (dialog.open) $('client-close').focus();
  else show(dialog);
  load();
}

const tierNamed = (text) => state.rules.tiers.find((name) => name.toLowerCase() === text.toLowerCase()) ?? '';

// load returns once the drawer is no older than the call.
function load() {
  loading = true;
  const turn = inquire(shown).catch((error) => error).then((result) => (turn === latest ? draw(result) : latest));
  latest = turn;
  return turn;
}

async function inquire(client) {
  const { who } = client;
  if (who.per) {
    const given = client.tierChosen ? claim.value : client.tier;
    return { who, given, standing: {}, usage: await get('usage', { ...who, tier: given }) };
  }
  client.refusal = lastRefused(who) ?? client.refusal;
  const standing = await get('client', { ...who, via: client.refusal?.via ?? '' });
  if (who.address) client.refusal ??= lastRefused({ address: standing.countedAs });

  const given = client.tierChosen ? claim.value : client.refusal?.givenTier ?? '';
  const tier = standing.listing?.tier ?? given;
  const usage = await get('usage', { ...who, tier });
  // A blocked client's limits are those of the tier under its block.
  usage.blocked = Boolean(standing.block) || usage.tier === 'blocked';
  if (usage.tier === 'blocked') usage.tier = tierNamed(tier);
  const known = standing.counted || standing.block || standing.listing || standing.lifted || client.refusal;
  // Without Redis, one process's having no counters says nothing of the fleet's.
  const unseen = !known && !usage.many && !standing.local;
  if (unseen) client.near ??= (await get('near', who)).clients;
  return { who, given, tierChosen: client.tierChosen, standing, usage, unseen };
}

function draw(result) {
  loading = false;
  if (failed) render(status);
  failed = result instanceof Error;
  if (failed) return say(result.message, 'bad', status);
  const { who, given, standing, usage, unseen } = result;
  render(claim, option('', 'None'), state.rules.tiers.map((name) => option(name)));
  claim.value = tierNamed(given);
  $('claim').hidden = Boolean(standing.listing || usage.many);
  render($('client-unseen'), unseen && drawUnseen(who));
  if (!who.per) {
    drawStanding(result);
    render($('client-subjects'), drawSubjects(who, usage.tier));
  }
  drawUsage({ ...who, tier: usage.tier }, usage);
}

// drawSubjects lists the client's users, addresses and the like whose own limits have refused its calls.
function drawSubjects(who, tier) {
  const subjects = refusedSubjects(who).slice(0, 10);
  const open = ({ per, value }) => (per === 'address' ? openClient({ address: value }) : openClient({ per, value }, tier));
  return subjects.length > 0 && h('p', { class: 'line' }, 'Refused by their own limits:', subjects.map((s) =>
    h('button', { class: 'link name', 'data-key': key(s.per, s.value), onclick: () => open(s) }, `${s.per} ${visible(s.value)}`)));
}

function drawUnseen(who) {
  const { near } = shown;
  return h('div', { class: 'notice warn' },
    h('strong', {}, `This ${who.key ? 'key' : 'address'} has not been seen.`),
    ' Nothing is counted for it now, no tier lists it, and it is not among the most refused.',
    near.length > 0 && h('p', { class: 'line' }, 'Did you mean', near.map((other) =>
      h('button', { class: 'link name', onclick: () => openClient(other) }, visible(other.key ?? other.address)))));
}

claim.onchange = () => {
  shown.tierChosen = true;
  load();
};

// One poll at a time, or on a slow link each would outdate the one before it.
onChange(() => dialog.open && !loading && load());
onWrite(() => dialog.open && load());
