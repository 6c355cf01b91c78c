subjects: [user]
actions:
  _all:
    month: 100000
    user: {period: second, max: 10, per: user}
    address: {period: minute, max: 600, per: address}
tiers:
  pro: {actions: {_all: {month: 5000000, user: 50}}}
