subjects: [account]
actions:
  "POST /login":
    minute: {max: 3, per: address, algorithm: sliding, count: failures, block: 15m}
    hour: {max: 20, per: account, algorithm: sliding, count: failures}
standalone: ["POST /login"]
