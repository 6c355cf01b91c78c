package admin_test

import (
	"crypto/rand"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/ah-ratelimit/ratelimit"
	"github.com/ah-ratelimit/ratelimit/admin"
)

func Example() {
	rl, err := ratelimit.New(ratelimit.Config{})
	if err != nil {
		log.Fatal(err)
	}
	secret := rand.Text()
	mux := http.NewServeMux()

	panel, err := admin.Handler(rl, admin.Token(secret))
	if err != nil {
		log.Fatal(err)
	}
	mux.Handle("/admin/", panel)

	block := httptest.NewRequest(http.MethodPost, "/admin/api/changes",
		strings.NewReader(`{"changes": [{"op": "assign", "client": "203.0.113.77", "tier": "blocked", "for": "1h"}]}`))
	block.Header.Set("Authorization", "Bearer "+secret)
	mux.ServeHTTP(httptest.NewRecorder(), block)

	for _, a := range rl.Rules().Clients {
		fmt.Println(a.Client, a.Tier)
	}
	rl.Close()
	// Output: 203.0.113.77 blocked
}
