package config_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/spf13/viper"

	"github.com/ah-ratelimit/ratelimit"
	"github.com/ah-ratelimit/ratelimit/config"
)

func Example() {
	v := viper.New()
	v.SetConfigType("yaml")
	if err := v.ReadConfig(bytes.NewReader(config.Default)); err != nil {
		log.Fatal(err)
	}
	cfg, err := ratelimit.FromViper(v)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(cfg.Actions["_all"])
	// Output: map[day:1000 minute:100 second:5]
}
