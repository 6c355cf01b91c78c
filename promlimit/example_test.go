package promlimit_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/ah-ratelimit/ratelimit"
	"github.com/ah-ratelimit/ratelimit/promlimit"
)

func Example() {
	rl, err := ratelimit.New(ratelimit.Config{})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()

	registry := prometheus.NewRegistry()
	registry.MustRegister(promlimit.Collector(rl))
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))

	if _, err := rl.Check(context.Background(), ratelimit.Call{Action: "search", Key: "acme"}); err != nil {
		log.Fatal(err)
	}
	scrape := httptest.NewRecorder()
	mux.ServeHTTP(scrape, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	for line := range strings.Lines(scrape.Body.String()) {
		if strings.HasPrefix(line, "ratelimit_calls_total") {
			fmt.Print(line)
		}
	}
	rl.Close()
	// Output:
	// ratelimit_calls_total{result="allowed"} 1
	// ratelimit_calls_total{result="error"} 0
	// ratelimit_calls_total{result="refused"} 0
}
