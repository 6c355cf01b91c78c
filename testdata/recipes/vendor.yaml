actions:
  geocode:
    vendor: {period: second, max: 10, burst: 1, global: true}
standalone: [geocode]
