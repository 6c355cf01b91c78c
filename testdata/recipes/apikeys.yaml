actions:
  apiKey: {minute: {max: 20, algorithm: sliding, count: failures, block: 5m}}
standalone: [apiKey]
