// Asks for the token when the API wants one.

import { token } from './api.js';
import { $, render } from './dom.js';
import { closeAll } from './modal.js';
import { lockedOut, refresh, state } from './state.js';

export function drawGate() {
  const closed = lockedOut() || !state.activity;
  const wantsToken = state.error?.status === 401;
  $('gate').hidden = !closed;
  $('app').hidden = closed;
  $('sign-out').hidden = !token.get();
  if (!closed) return;

  closeAll();
  $('token-fields').hidden = !wantsToken;
  if (wantsToken) {
    render($('gate-message'), token.get() && 'That token is wrong.');
    token.forget();
    $('token').focus();
  } else {
    render($('gate-message'), lockedOut() ? 'Sign in to the application as an operator, then reload this page.' : state.error?.message);
  }
}

$('sign-in').onsubmit = (event) => {
  event.preventDefault();
  token.set($('token').value.trim());
  event.target.reset();
  refresh();
};

$('sign-out').onclick = () => {
  token.forget();
  location.reload();
};
