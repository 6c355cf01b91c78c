// Package e2e tests the limiter through its public API, on each store.
package e2e
