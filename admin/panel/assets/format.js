// Turns the API's values into words.

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

export const exact = (n) => n.toLocaleString('en');
export const count = (n) => (n < 1e6 ? exact(n) : compact.format(n));
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? '' : 's'}`;
export const rate = (n) => (n >= 100 ? count(Math.round(n)) : exact(Number(n.toFixed(n < 1 ? 2 : 1))));

const units = [['d', 86400], ['h', 3600], ['m', 60], ['s', 1]];

// duration gives the two largest units, such as "2h 5m".
export function duration(seconds) {
  if (seconds < 1) return `${Math.ceil(seconds * 1000)}ms`;
  let rest = Math.ceil(seconds);
  const first = units.findIndex(([, length]) => rest >= length);
  return units.slice(first, first + 2).flatMap(([unit, length]) => {
    const n = Math.floor(rest / length);
    rest %= length;
    return n ? [n + unit] : [];
  }).join(' ');
}

// visible spells out the characters with which one key could pass for another.
export const visible = (text) =>
  text.replace(/[\p{C}\p{Zl}\p{Zp}]|[^\S ]|^ | $|(?<= ) /gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

export function looksLikeAddress(text) {
  const [host] = text.split('/');
  return /^\d{1,3}(\.\d{1,3}){3}$/.test(host) || URL.canParse(`http://[${host}]`);
}

// breadth says what a network covers, or nothing if the name is one client's.
export function breadth(name, ipv6Prefix) {
  const [host, length] = name.split('/');
  if (length === undefined || !looksLikeAddress(name)) return '';
  const [family, clientLength, clients] = host.includes(':') ? ['IPv6', ipv6Prefix, `/${ipv6Prefix} networks`] : ['IPv4', 32, 'addresses'];
  if (length === '0') return `every ${family} address`;
  return length < clientLength ? `${count(2 ** (clientLength - length))} ${clients}` : '';
}

export const limitName = (row, name) => `${visible(row)} · ${name}`;
export const maxText = (max) => (max === 0 ? 'deny all' : exact(max));

export const isConcurrent = (limit) => limit.algorithm === 'concurrent';

// settings lists what a limit has beyond its max and period.
export const settings = (limit) => [
  limit.algorithm !== 'fixed' && !limit.burst && limit.algorithm,
  limit.burst && `burst ${exact(limit.burst)}`,
  limit.unit === 'calls' && '1 per call',
  limit.unit && !['cost', 'calls'].includes(limit.unit) && `in ${limit.unit}`,
  limit.per && limit.per !== 'client' && `per ${limit.per}`,
  limit.count !== 'all' && limit.count && `counts ${limit.count}`,
  limit.block !== 'none' && limit.block && `blocks for ${limit.block}`,
  limit.global && 'global',
  limit.on_outage && `${limit.on_outage} in an outage`,
  limit.shadow && 'shadow',
].filter(Boolean);

export function limitText(limit) {
  const amount = [limit.max !== undefined && maxText(limit.max), limit.period && !isConcurrent(limit) && `per ${limit.period}`].filter(Boolean).join(' ');
  return [amount, ...settings(limit)].filter(Boolean).join(', ');
}

export const tierTone = (tier) => ({ blocked: 'bad', exempt: 'good' })[tier.toLowerCase()] ?? 'accent';
