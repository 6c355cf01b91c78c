// Gathers the fleet's refusals by client.

import { key } from './dom.js';
import { state } from './state.js';

// refusedClients has each client once, most refused first. Those that only a shadow
// limit would refuse come last, since nothing is happening to them.
export function refusedClients() {
  const clients = [...Map.groupBy(state.activity.refused, (r) => key(r.key, r.address))].map(([id, entries]) => {
    const enforced = entries.filter((r) => !r.shadow);
    const causes = enforced.length ? enforced : entries;
    const [first] = entries;
    return {
      id, causes, who: first.key ? { key: first.key } : { address: first.address }, tier: first.tierNow, shadow: !enforced.length,
      total: causes.reduce((total, r) => total + r.count, 0),
    };
  });
  return clients.sort((a, b) => a.shadow - b.shadow || b.total - a.total);
}

// lastRefused returns one of a client's refusals, which tell what only its calls can: the
// tier that the application gives it, and the network that lists it.
export const lastRefused = (who) => state.activity.refused.find((r) => r.key === who.key && r.address === who.address);

export const refusedSubjects = (who) => (state.activity.subjects ?? []).filter((s) => s.key === who.key && s.address === who.address);
