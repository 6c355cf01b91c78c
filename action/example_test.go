package action_test

import (
	"context"
	"fmt"
	"log"
	"net/http"

	"github.com/ah-ratelimit/ratelimit/action"
)

func Example() {
	d := action.NewDispatcher()
	err := d.Add(action.Action{Name: "hello", Run: func(_ context.Context, r *action.Request) (any, error) {
		return fmt.Sprint("Hello, ", r.Params["name"]), nil
	}})
	if err != nil {
		log.Fatal(err)
	}
	d.Use(action.Middleware{
		Name:     "auth",
		Priority: 1,
		Before: func(ctx context.Context, r *action.Request) (context.Context, error) {
			if r.Params["name"] == nil {
				return nil, &action.Error{Status: http.StatusUnauthorized, Message: "who are you?"}
			}
			return ctx, nil
		},
	})

	conn := &action.Connection{ID: "c1", RemoteAddr: "192.0.2.1:4000"}
	fmt.Println(d.Dispatch(context.Background(), conn, "hello", map[string]any{"name": "Ada"}))
	fmt.Println(d.Dispatch(context.Background(), conn, "hello", nil))
	// Output:
	// Hello, Ada <nil>
	// <nil> who are you?
}
