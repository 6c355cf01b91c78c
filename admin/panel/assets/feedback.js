// Asks before an action, and says how it went.

import { $, render } from './dom.js';
import { show } from './modal.js';
import { onRecovery } from './state.js';

// ask resolves to 'yes' for the risky choice, 'other' for the safe one, and '' for Cancel.
export function ask(question, { yes, other }) {
  const dialog = $('confirm');
  render($('confirm-text'), question);
  for (const [id, label] of [['confirm-yes', yes], ['confirm-other', other]]) {
    render($(id), label);
    $(id).hidden = !label;
  }
  dialog.returnValue = '';
  show(dialog);
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

export const confirmed = async (question, verb) => (await ask(question, { yes: verb })) === 'yes';

let timer;

export function say(text, tone = 'good', place = $('toast')) {
  place.className = tone;
  render(place, text);
  if (place !== $('toast')) return;
  clearTimeout(timer);
  timer = setTimeout(() => render(place), tone === 'good' ? 5000 : 15_000);
}

// report says how a write ended.
export const report = (writing, success, place) =>
  writing.then(() => say(success, 'good', place), (error) => say(error.message, 'bad', place));

onRecovery(() => {
  for (const place of document.querySelectorAll('[role=status].bad')) render(place);
});
