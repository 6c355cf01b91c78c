// Asks before a new limit makes a tier or a row by mistake, or takes another limit's place.

import { post } from './api.js';
import { ask } from './feedback.js';
import { limitName, limitText } from './format.js';

// review resolves to what the operator wants done with a change that adds a limit:
// {add} is the change to make, {edit} the limit to edit instead, and {} is neither.
export async function review(change) {
  const { doubts, replaces } = await post('review', change);
  for (const { field, message, meant } of doubts) {
    const choice = await ask(meant ? `${message} Did you mean "${meant}"?` : message, { yes: `Make the ${field}`, other: meant && `Use ${meant}` });
    if (choice === 'other') return review({ ...change, [field]: meant });
    if (choice !== 'yes') return {};
  }
  if (replaces.length === 0) return { add: change };

  const [{ tier, row, rule: old }] = replaces;
  const isShadow = change.limit.shadow === 'true';
  const value = limitText({ period: old.name, ...old.limit });
  const choice = await ask(
    `${limitName(row, old.name)} is already in force${tier ? ` for ${tier}` : ''} (${value}), and adding this would change it.`,
    isShadow ? { yes: 'Edit that limit', other: 'Add the shadow beside it' } : { other: 'Edit that limit' });
  if (!choice) return {};
  return isShadow && choice === 'other' ? review(beside(change, old)) : { edit: replaces[0] };
}

// beside gives a shadow a name of its own, and all that it would have inherited by the old one.
function beside(change, old) {
  const limit = { period: old.name, ...old.limit, ...change.limit };
  if (change.limit.algorithm && !change.limit.burst) delete limit.burst;
  if (limit.algorithm === 'concurrent') delete limit.period;
  return { ...change, name: `${change.name}-shadow`, limit };
}
