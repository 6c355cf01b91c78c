package web_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/coder/websocket"

	"github.com/ah-ratelimit/ratelimit/action"
	"github.com/ah-ratelimit/ratelimit/action/web"
)

func ExampleHandler() {
	d := action.NewDispatcher()
	err := d.Add(action.Action{Name: "hello", Run: func(_ context.Context, r *action.Request) (any, error) {
		return fmt.Sprint("Hello, ", r.Params["name"]), nil
	}})
	if err != nil {
		log.Fatal(err)
	}
	server := httptest.NewServer(web.Handler(d))
	defer server.Close()

	// Over HTTP.
	resp, err := http.Get(server.URL + "/api/hello?name=Ada")
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(string(body))

	// Over a WebSocket.
	ctx := context.Background()
	socket, _, err := websocket.Dial(ctx, server.URL+"/ws", nil) //nolint:bodyclose // the library closes it
	if err != nil {
		log.Panic(err)
	}
	defer socket.Close(websocket.StatusNormalClosure, "")
	_ = socket.Write(ctx, websocket.MessageText, []byte(`{"messageId": 1, "action": "hello", "params": {"name": "Grace"}}`))
	_, reply, _ := socket.Read(ctx)
	fmt.Println(string(reply))

	// Output:
	// "Hello, Ada"
	// {"messageId":1,"response":"Hello, Grace"}
}
