package grpclimit_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/ah-ratelimit/ratelimit"
	"github.com/ah-ratelimit/ratelimit/grpclimit"
)

func Example() {
	rl, err := ratelimit.New(ratelimit.Config{Actions: map[string]ratelimit.Limits{
		"/grpc.health.v1.Health/Check": {"minute": {Max: 1}},
	}})
	if err != nil {
		log.Panic(err)
	}
	defer rl.Close()

	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(grpclimit.Unary(rl)),
		grpc.ChainStreamInterceptor(grpclimit.Stream(rl)),
	)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Panic(err)
	}
	defer conn.Close()
	for range 2 {
		_, err := grpc_health_v1.NewHealthClient(conn).Check(context.Background(), &grpc_health_v1.HealthCheckRequest{})
		fmt.Println(status.Code(err))
	}
	// Output:
	// OK
	// ResourceExhausted
}
